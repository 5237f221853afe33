# Writes reference.csv. In this directory: python glm_data.py | Rscript reference.R
suppressMessages({
  library(lme4)
  library(MASS)
  library(survival)
})
d <- read.csv(file("stdin"))
d$failures <- d$trials - d$successes

extract_rows <- function(fit, terms = c("Intercept", "x", "z")) {
  data.frame(term = terms, estimate = coef(summary(fit))[, 1], se = coef(summary(fit))[, 2])
}

fit_glm <- function(formula, link) extract_rows(glm(formula, binomial(link), d))

fit_ordinal <- function(method) {
  fit <- polr(factor(grade) ~ x + z, d, method = method, Hess = TRUE)
  extract_rows(fit, c("x", "z", "cut[0|1]", "cut[1|2]", "cut[2|3]"))
}

fit_mixed <- function(link) {
  fit <- glmer(cbind(clustered, trials - clustered) ~ x + z + (1 | site), d, binomial(link), nAGQ = 9)
  sd <- attr(VarCorr(fit)$site, "stddev")
  rbind(extract_rows(fit), data.frame(term = "sd(Intercept|site)", estimate = sd, se = NA))
}

fit_censored <- function() {
  start <- ifelse(d$status == "left", NA, d$reading)
  end <- ifelse(d$status == "right", NA, ifelse(d$status == "interval", d$upper, d$reading))
  fit <- survreg(Surv(start, end, type = "interval2") ~ x + z, d, dist = "gaussian")
  data.frame(
    term = c("Intercept", "x", "z", "sigma"),
    estimate = c(coef(fit), fit$scale),
    se = sqrt(diag(vcov(fit))) * c(1, 1, 1, fit$scale)
  )
}

results <- list(
  bernoulli_probit = fit_glm(event ~ x + z, "probit"),
  bernoulli_cloglog = fit_glm(event ~ x + z, "cloglog"),
  bernoulli_log = fit_glm(rare ~ x + z, "log"),
  binomial_logit = fit_glm(cbind(successes, failures) ~ x + z, "logit"),
  binomial_probit = fit_glm(cbind(successes, failures) ~ x + z, "probit"),
  binomial_cloglog = fit_glm(cbind(successes, failures) ~ x + z, "cloglog"),
  binomial_log = fit_glm(cbind(few, trials - few) ~ x + z, "log"),
  ordinal_probit = fit_ordinal("probit"),
  ordinal_cloglog = fit_ordinal("cloglog"),
  gaussian_log = extract_rows(glm(amount ~ x + z, gaussian("log"), d, start = c(1, 0, 0))),
  mixed_logit = fit_mixed("logit"),
  mixed_probit = fit_mixed("probit"),
  censored = fit_censored()
)
table <- do.call(rbind, Map(function(model, rows) cbind(model, rows), names(results), results))
table[c("estimate", "se")] <- round(table[c("estimate", "se")], 5)
write.csv(table, "reference.csv", row.names = FALSE)
