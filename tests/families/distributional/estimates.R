# Simulates data.csv, and stores maximum likelihood fits to it in estimates.csv. In this directory:
#   Rscript estimates.R
# Each estimate is converted to the name, sign and scale of its row in bayesimp's summary.
library(pscl)
library(glmmTMB)

set.seed(1)
n <- 600
x <- round(rnorm(n, 1), 2)
w <- rbinom(n, 1, 0.5)
g <- rep(1:40, each = 15)
u <- rnorm(40, 0, 0.5)[g]
mu <- exp(0.8 + 0.4 * x)
present <- function() rbinom(n, 1, plogis(0.3 + 0.9 * w))
d <- data.frame(
  x, w, g,
  count = present() * rpois(n, mu),
  overdispersed = present() * rnbinom(n, 3, mu = 2 * mu),
  amount = signif(present() * rgamma(n, 3, 3 / mu), 4),
  grouped_count = present() * rpois(n, mu * exp(u)),
  grouped_score = round(rnorm(n, 1 + x + u, exp(-0.5 + 0.3 * x + 0.4 * w)), 3),
  grouped_overdispersed = rnbinom(n, exp(0.5 + w), mu = 2 * mu * exp(u)),
  proportion = round(rbeta(n, plogis(0.3 * x) * exp(2 + w), plogis(-0.3 * x) * exp(2 + w)), 4)
)
d$trials <- sample(3:12, n, replace = TRUE)
d$successes <- present() * rbinom(n, d$trials, plogis(0.5 * x - 1))
write.csv(d, "data.csv", row.names = FALSE)

build_rows <- function(table, template, factor = 1) {
  terms <- sub("(Intercept)", "Intercept", rownames(table), fixed = TRUE)
  data.frame(row = sprintf(template, terms), estimate = factor * table[, 1], se = abs(factor) * table[, 2])
}
# By the delta method.
exponentiate_row <- function(name, estimate, se) {
  data.frame(row = name, estimate = exp(estimate), se = exp(estimate) * se)
}
add_log_likelihood <- function(rows, value) {
  rbind(rows, data.frame(row = "log_likelihood", estimate = as.numeric(value), se = NA))
}

# zeroinfl models a structural zero, which has the probability 1 - psi. hurdle models psi.
convert_pscl <- function(fit) {
  tables <- summary(fit)$coefficients
  rows <- rbind(
    build_rows(tables$count[1:2, ], "%s"),
    build_rows(tables$zero, "psi[%s]", if (inherits(fit, "zeroinfl")) -1 else 1)
  )
  if (nrow(tables$count) > 2) {
    rows <- rbind(rows, exponentiate_row("shape", tables$count[3, 1], tables$count[3, 2]))
  }
  add_log_likelihood(rows, logLik(fit))
}

convert_glmmtmb <- function(fit, scale_name = NULL, scale_factor = 1) {
  tables <- summary(fit)$coefficients
  fixed <- summary(fit$sdr, "fixed")
  rows <- build_rows(tables$cond, "%s")
  if (!is.null(tables$zi)) rows <- rbind(rows, build_rows(tables$zi, "psi[%s]", -1))
  if (!is.null(scale_name)) {
    rows <- rbind(rows, build_rows(tables$disp, paste0(scale_name, "[%s]"), scale_factor))
  }
  if ("theta" %in% rownames(fixed)) {
    rows <- rbind(rows, exponentiate_row("sd(Intercept|g)", fixed["theta", 1], fixed["theta", 2]))
  }
  add_log_likelihood(rows, logLik(fit))
}

# The two parts of a lognormal hurdle have separate likelihoods.
zero_part <- glm(amount > 0 ~ w, binomial, d)
log_part <- lm(log(amount) ~ x, d, subset = amount > 0)
sigma <- sqrt(mean(residuals(log_part)^2))
lognormal <- add_log_likelihood(
  rbind(
    build_rows(coef(summary(log_part)), "%s"),
    build_rows(coef(summary(zero_part)), "psi[%s]"),
    exponentiate_row("sigma", log(sigma), (2 * nobs(log_part))^-0.5)
  ),
  logLik(zero_part) + logLik(log_part) - sum(log(d$amount[d$amount > 0]))
)

# In glmmTMB 1.1.5, the dispformula of a gaussian model is for the log variance.
stopifnot(packageVersion("glmmTMB") == "1.1.5")
log_sd_factor <- 0.5
fits <- list(
  zero_inflated_poisson = convert_pscl(zeroinfl(count ~ x | w, d)),
  zero_inflated_negativebinomial = convert_pscl(zeroinfl(overdispersed ~ x | w, d, dist = "negbin")),
  zero_inflated_binomial = convert_glmmtmb(
    glmmTMB(cbind(successes, trials - successes) ~ x, d, binomial, ziformula = ~w)
  ),
  hurdle_poisson = convert_pscl(hurdle(count ~ x | w, d)),
  hurdle_negativebinomial = convert_pscl(hurdle(overdispersed ~ x | w, d, dist = "negbin")),
  hurdle_gamma = convert_glmmtmb(
    glmmTMB(amount ~ x, d, ziGamma("log"), ziformula = ~w, dispformula = ~x), "shape"
  ),
  hurdle_lognormal = lognormal,
  beta = convert_glmmtmb(glmmTMB(proportion ~ x, d, beta_family, dispformula = ~w), "precision"),
  grouped_zero_inflated_poisson = convert_glmmtmb(
    glmmTMB(grouped_count ~ x + (1 | g), d, poisson, ziformula = ~w)
  ),
  grouped_gaussian = convert_glmmtmb(
    glmmTMB(grouped_score ~ x + (1 | g), d, dispformula = ~ x + w), "sigma", log_sd_factor
  ),
  grouped_negativebinomial = convert_glmmtmb(
    glmmTMB(grouped_overdispersed ~ x + (1 | g), d, nbinom2, dispformula = ~w), "shape"
  )
)
estimates <- do.call(rbind, Map(function(name, rows) cbind(model = name, rows), names(fits), fits))
estimates[c("estimate", "se")] <- signif(estimates[c("estimate", "se")], 9)
write.csv(estimates, "estimates.csv", row.names = FALSE)
