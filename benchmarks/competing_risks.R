# The reference results of competing_risks.py, as CSV on the standard output.
suppressMessages(library(survival))
write_results <- function(...) write.csv(data.frame(...), row.names = FALSE)
times <- c(120, 240)

if (commandArgs(TRUE)[1] == "mgus2") {
  data <- transform(mgus2, time = ifelse(pstat == 1, ptime, futime))
  data$cause <- factor(ifelse(data$pstat == 1, 1, 2 * data$death), 0:2, c("censored", "pcm", "death"))
  # Without a start time, the Efron denominator of survfit exceeds the total risk in survival 3.5-3.
  data$start <- 0
  model <- coxph(Surv(start, time, cause) ~ age + sex, data, id = id)
  curves <- survfit(model, newdata = data.frame(age = 70, sex = "M"))
  adjusted <- curves$pstate[findInterval(times, curves$time), 1, -1]
  crude <- summary(survfit(Surv(time, cause) ~ 1, data), times = times)
  risks <- paste(rep(c("pcm", "death"), each = length(times)), "by", times)
  write_results(
    quantity = c(
      "pcm~age", "pcm~sex[M]", "death~age", "death~sex[M]",
      paste("man of 70:", risks), paste("all:", risks)
    ),
    estimate = c(coef(model), adjusted, crude$pstate[, -1]),
    error = c(sqrt(diag(model$naive.var)), rep(NA, length(risks)), crude$std.err[, -1])
  )
} else {
  set.seed(1)
  formulas <- c("Surv(t, d == 1) ~ x1 + x2", "Surv(t, d == 2) ~ x1 + x2")
  invisible(capture.output(imputations <- suppressWarnings(smcfcs::smcfcs(
    smcfcs::ex_compet, "compet", formulas, c("", "", "logreg", "norm"), m = 50
  ))$impDatasets))
  pooled <- lapply(formulas, function(formula) {
    fits <- lapply(imputations, function(data) coxph(as.formula(formula), data))
    estimates <- sapply(fits, coef)
    within <- rowMeans(sapply(fits, function(fit) diag(vcov(fit))))
    cbind(rowMeans(estimates), sqrt(within + (1 + 1 / length(fits)) * apply(estimates, 1, var)))
  })
  pooled <- do.call(rbind, pooled)
  write_results(
    quantity = c("1~x1", "1~x2", "2~x1", "2~x2"), estimate = pooled[, 1], error = pooled[, 2]
  )
}
