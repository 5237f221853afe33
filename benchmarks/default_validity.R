# The R methods of default_validity.py: mice with its defaults, and the complete data.
#
#     Rscript default_validity.R JOBS.json
#
# Prints one line of JSON for each job, with the coefficients of each of its formulas.

suppressPackageStartupMessages({
  library(jsonlite)
  library(lme4)
  library(mice)
  library(survival)
})

fit_analysis <- function(text, likelihood, data) {
  formula <- as.formula(text)
  family <- switch(likelihood, bernoulli = binomial(), poisson = poisson())
  if (grepl("|", text, fixed = TRUE)) {
    return(if (is.null(family)) lmer(formula, data) else glmer(formula, data, family))
  }
  switch(likelihood,
    gaussian = lm(formula, data),
    negativebinomial = MASS::glm.nb(formula, data),
    cox = coxph(formula, data, model = TRUE),
    glm(formula, family, data)
  )
}

build_coefficient_table <- function(term, estimate, sd, df) {
  margin <- qt(0.975, df) * sd
  data.frame(
    term = as.character(term), estimate = estimate, sd = sd,
    lower = estimate - margin, upper = estimate + margin, row.names = NULL
  )
}

# The cluster-robust (CR3) covariance of a linear mixed model's fixed effects.
compute_cluster_sandwich <- function(fit, clusters) {
  scales <- sqrt(colMeans(getME(fit, "X")^2))
  design <- sweep(getME(fit, "X"), 2, scales, "/")
  covariance <- crossprod(getME(fit, "A")) + Diagonal(nrow(design))
  weighted_design <- as.matrix(solve(covariance, design))
  residuals <- drop(getME(fit, "y") - getME(fit, "X") %*% fixef(fit))
  information <- crossprod(design, weighted_design)
  influences <- sapply(split(seq_along(clusters), clusters), function(rows) {
    weighted_rows <- weighted_design[rows, , drop = FALSE]
    remaining <- information - crossprod(design[rows, , drop = FALSE], weighted_rows)
    MASS::ginv(remaining, tol = 1e-13) %*% crossprod(weighted_rows, residuals[rows]) / scales
  })
  tcrossprod(influences) * (ncol(influences) - 1) / ncol(influences)
}

summarize_complete_fit <- function(fit, data) {
  if (inherits(fit, "merMod")) {
    estimate <- fixef(fit)
    covariance <- if (isLMM(fit)) compute_cluster_sandwich(fit, data$cluster) else vcov(fit)
    df <- length(unique(data$cluster)) - 1
  } else {
    estimate <- coef(fit)
    covariance <- if (inherits(fit, "coxph")) vcov(fit) else sandwich::vcovHC(fit, "HC3")
    df <- nrow(data) - length(estimate)
  }
  build_coefficient_table(names(estimate), estimate, sqrt(diag(as.matrix(covariance))), df)
}

run_complete <- function(job, data) {
  fits <- lapply(job$formulas, fit_analysis, job$likelihood, data)
  list(tables = lapply(fits, summarize_complete_fit, data))
}

run_mice <- function(job, data) {
  predictors <- make.predictorMatrix(data)
  predictors[, intersect(c("id", "cluster"), names(data))] <- 0
  imputed <- mice(data, predictorMatrix = predictors, printFlag = FALSE, seed = job$seed)
  tables <- lapply(job$formulas, function(text) {
    fits <- lapply(complete(imputed, "all"), function(x) fit_analysis(text, job$likelihood, x))
    if (inherits(fits[[1]], "merMod")) loadNamespace("broom.mixed")
    pooled <- summary(pool(as.mira(fits)))
    build_coefficient_table(pooled$term, pooled$estimate, pooled$std.error, pooled$df)
  })
  imputations <- lapply(imputed$imp[unlist(job$incomplete_columns)], function(copies) {
    unname(lapply(copies, function(values) I(as.character(values))))
  })
  list(tables = tables, imputations = imputations, families = as.list(imputed$method))
}

run_job <- function(job) {
  data <- read.csv(job$path, na.strings = "", stringsAsFactors = TRUE)
  data$id <- as.integer(data$id)
  if (job$likelihood == "bernoulli") data$y <- factor(data$y)
  switch(job$method, complete = run_complete(job, data), mice = run_mice(job, data))
}

for (job in read_json(commandArgs(trailingOnly = TRUE)[1])) {
  start <- proc.time()
  result <- tryCatch(
    suppressMessages(suppressWarnings(run_job(job))),
    error = function(error) list(error = conditionMessage(error))
  )
  result$fit_seconds <- sum((proc.time() - start)[1:2])
  cat(toJSON(result, auto_unbox = TRUE, digits = NA, na = "null"), "\n", sep = "")
}
