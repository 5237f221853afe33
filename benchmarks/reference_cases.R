# Times one fit of JointAI. reference_cases.py passes a directory with table.csv and request.json,
# and reads result.json from it.
suppressMessages({
  library(JointAI)
  library(survival)
})
future::plan(future::multicore, workers = 2)
options(contrasts = rep("contr.treatment", 2))

directory <- commandArgs(TRUE)
request <- jsonlite::read_json(file.path(directory, "request.json"))
table <- read.csv(file.path(directory, "table.csv"))
for (name in names(request$is_ordered)) {
  table[[name]] <- factor(table[[name]], ordered = request$is_ordered[[name]])
}
models <- unlist(sapply(request$lognormal_columns, function(name) setNames("lognorm", name)))

fit_model <- function(data, adaptation_count, iteration_count) {
  arguments <- list(
    formula = as.formula(request$formula), data = data, models = models, n.chains = 2,
    n.adapt = adaptation_count, n.iter = iteration_count, seed = 1, progress.bar = "none",
    mess = FALSE, warn = FALSE
  )
  if (request$family == "bernoulli") arguments$family <- binomial()
  function_name <- switch(request$family,
    gaussian = if (grepl("[|]", request$formula)) "lme_imp" else "lm_imp",
    bernoulli = "glm_imp",
    ordinal = "clm_imp",
    weibull = "survreg_imp",
    cox = "coxph_imp"
  )
  do.call(function_name, arguments)
}

invisible(fit_model(head(table, 1000), 0, 0))  # loads JointAI's code, and runs no chain
total_seconds <- system.time(
  fit <- fit_model(table, request$adaptation_count, request$iteration_count)
)[["elapsed"]]
chain_seconds <- vapply(fit$comp_info$duration$sample, as.numeric, 0, units = "secs")
result <- list(
  total_seconds = total_seconds,
  sampling_seconds = max(chain_seconds),
  draws = lapply(fit$MCMC, function(chain) unclass(as.matrix(chain)))
)
jsonlite::write_json(result, file.path(directory, "result.json"), auto_unbox = TRUE, digits = NA)
