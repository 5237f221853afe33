# Writes reference.csv, from the CSV files of survey_samples.CASES in the directory given as argument.
library(survey)
directory <- commandArgs(TRUE)[1]
read <- function(name) {
  data <- read.csv(file.path(directory, paste0(name, ".csv")))
  names(data)[names(data) == "g"] <- "group"  # svyglm has a variable g of its own
  data
}
data(api)
data(nhanes)
lonely <- subset(read("paired"), h > 0 | psu == 1)
designs <- list(
  stratified = svydesign(~1, strata = ~h, weights = ~w, fpc = ~size, data = read("stratified")),
  two_stage = svydesign(~psu + unit, fpc = ~size1 + size2, data = read("two_stage")),
  paired = svydesign(~psu, strata = ~h, weights = ~w, nest = TRUE, data = read("paired")),
  fay = svrepdesign(weights = ~w, repweights = "rep", type = "Fay", rho = 0.3, mse = TRUE,
                    data = read("fay")),
  jackknife = svrepdesign(weights = ~w, repweights = "rep", type = "JK1", scale = 14 / 15,
                          data = read("jackknife"))
)
rows <- list()
add <- function(case, kind, result, design, effect = NA) {
  rows[[length(rows) + 1]] <<- data.frame(case, kind, estimate = signif(coef(result), 8),
    se = signif(as.vector(SE(result)), 8), effect = signif(effect, 8), df = degf(design))
}
add_analyses <- function(case, design, formula, family, means) {
  add(case, "model", do.call(svyglm, list(formula, design, family = family())), design)
  result <- svymean(means, design, deff = "replace")
  add(case, "means", result, design, as.vector(deff(result)))
}
for (case in names(designs)) {
  design <- designs[[case]]
  if (case %in% c("paired", "fay")) add_analyses(case, design, event ~ x + group, quasibinomial, ~x + group)
  else add_analyses(case, design, y ~ x + group, gaussian, ~x + group)
  add(case, "domain_mean", svymean(~x, subset(design, group == "c")), design)
}
design <- designs$paired
add("paired", "domain_model", svyglm(y ~ x, subset(design, h < 5 | psu == 1)), design)
add("paired", "total", svytotal(~x, design), design)
for (method in c("adjust", "certainty")) {
  options(survey.lonely.psu = method)
  design <- svydesign(~psu, strata = ~h, weights = ~w, nest = TRUE, data = lonely)
  add(method, "means", svymean(~x, design), design)
}
formula <- api00 ~ ell + meals + mobility
add_analyses("apistrat", svydesign(~1, strata = ~stype, weights = ~pw, fpc = ~fpc, data = apistrat),
             formula, gaussian, ~api00 + ell)
add_analyses("apiclus2", svydesign(~dnum + snum, fpc = ~fpc1 + fpc2, data = apiclus2),
             formula, gaussian, ~api00 + ell)
add_analyses("apiclus1", as.svrepdesign(svydesign(~dnum, weights = ~pw, data = apiclus1)),
             formula, gaussian, ~api00 + ell)
add_analyses("nhanes", svydesign(~SDMVPSU, strata = ~SDMVSTRA, weights = ~WTMEC2YR, nest = TRUE,
                                 data = subset(nhanes, !is.na(HI_CHOL))),
             HI_CHOL ~ factor(race) + agecat + RIAGENDR, quasibinomial, ~HI_CHOL + agecat)
write.csv(do.call(rbind, rows), "reference.csv", row.names = FALSE, quote = FALSE)
