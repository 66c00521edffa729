# Writes quadrature.json: lme4's adaptive Gauss-Hermite fits to extended.csv. Run it from this directory.
library(lme4)
data <- read.csv("extended.csv")
control <- glmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10), tolPwrss = 1e-12)

summarize_fit <- function(formula, family, points) {
  fit_with <- function(points) glmer(as.formula(formula), data, family, control = control, nAGQ = points)
  model <- fit_with(points)
  # With several points lme4 omits the saturated model's log-likelihood, which the GLM supplies.
  plain <- glm(reformulas::nobars(as.formula(formula)), family, data)
  list(
    formula = formula, family = family, points = points,
    loglik = as.numeric(logLik(model)) + as.numeric(logLik(plain)) + deviance(plain) / 2,
    estimate = unname(fixef(model)), se = unname(sqrt(diag(as.matrix(vcov(model))))),
    sd = sqrt(VarCorr(model)[[1]][1])
  )
}

models <- list(
  c("I(hits > 2) ~ a + (1 | g)", "binomial"),
  c("cbind(hits, 12 - hits) ~ a + f + (1 | g)", "binomial"),
  c("count ~ a + (0 + b | g)", "poisson"),
  c("clumped ~ a + (1 | row)", "poisson")
)
data$row <- seq_len(nrow(data))
fits <- list()
for (model in models) for (points in c(2, 5, 25)) fits <- c(fits, list(summarize_fit(model[1], model[2], points)))
jsonlite::write_json(fits, "quadrature.json", auto_unbox = TRUE, digits = 9)
