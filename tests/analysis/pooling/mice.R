# Makes mice.json from long.csv, which is an export of synthetic data with m = 6. In this folder:
#   Rscript mice.R
library(mice)
long <- read.csv("long.csv", stringsAsFactors = TRUE)
imp <- as.mids(long)
again <- complete(imp, "long", include = TRUE)
stopifnot(imp$m == 6, isTRUE(all.equal(again[-2], long[-2], check.attributes = FALSE)))

tests <- function(full, null) {
  pooled <- summary(pool(full), type = "all", conf.int = TRUE)
  list(
    pooled = pooled[c("term", "estimate", "std.error", "2.5 %", "97.5 %", "df", "p.value",
                      "fmi", "riv", "lambda", "ubar", "b")],
    d1 = c(D1(full, null)$result),
    d1_large = c(mitml::testModels(full$analyses, null$analyses, "D1")$test),
    d2 = c(D2(full, null)$result),
    d2_likelihood = c(D2(full, null, use = "likelihood")$result),
    d3 = D3(full, null)$result
  )
}
first <- function(fits, m) as.mira(fits$analyses[1:m])
linear <- with(imp, lm(y ~ g + x + z))
found <- list(
  mice = as.character(packageVersion("mice")),
  linear = tests(linear, with(imp, lm(y ~ x + z))),
  slope = tests(linear, with(imp, lm(y ~ g + x))),
  few = tests(first(linear, 3), first(with(imp, lm(y ~ x + z)), 3)),
  logistic = tests(with(imp, glm(b ~ g + x, binomial)), with(imp, glm(b ~ x, binomial))),
  poisson = tests(with(imp, glm(k ~ x + z, poisson)), with(imp, glm(k ~ 1, poisson))),
  gamma = tests(with(imp, glm(exp(y / 4) ~ x + z, Gamma("log"))),
                with(imp, glm(exp(y / 4) ~ 1, Gamma("log"))))
)
writeLines(jsonlite::toJSON(found, digits = 12, dataframe = "values", auto_unbox = TRUE), "mice.json")
