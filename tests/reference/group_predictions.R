# glmmTMB's standard errors of predictions with conditional modes. Run it in this directory.
library(glmmTMB)
data <- read.csv("extended.csv")
cases <- list(
  poisson = list(formula = "count ~ a + (1 | g)", family = "poisson", zi = "~ 0"),
  inflated = list(formula = "count ~ a + (1 | g)", family = "poisson", zi = "~ z"),
  beta = list(formula = "cover ~ a + (1 | g)", family = "beta_family", zi = "~ 0")
)
results <- lapply(cases, function(case) {
  model <- glmmTMB(as.formula(case$formula), data, family = case$family, ziformula = as.formula(case$zi))
  se <- lapply(c(link = "link", response = "response"), function(type) {
    predict(model, data[1:30, ], type = type, se.fit = TRUE)$se.fit
  })
  c(case, se)
})
jsonlite::write_json(results, "group_predictions.json", auto_unbox = TRUE, digits = 6)
