# Writes shrinkage.json: unpenalised terms, unstandardised columns, and the beta and Tweedie families.
bundled <- function(name) read.csv(sprintf("../../jaxsel/datasets/%s.csv", name), stringsAsFactors = TRUE)
crime <- bundled("uscrime"); pima <- bundled("pima"); quine <- bundled("quine")

fit_glmnet <- function(x, y, lambda, fixed = NULL, ...) {
  x <- model.matrix(~., x)[, -1]
  fit <- glmnet::glmnet(x, y, lambda = lambda * c(8, 4, 2, 1), penalty.factor = 1 - colnames(x) %in% fixed,
                        thresh = 1e-22, maxit = 1e7, ...)
  unname(as.matrix(coef(fit))[, 4])
}

fit_adaptive <- function(y, x, fixed, family) {
  standardised <- scale(x) * sqrt(nrow(x) / (nrow(x) - 1))
  table <- data.frame(y = y, standardised, all = 1)
  penalised <- paste(setdiff(colnames(x), fixed), collapse = " + ")
  formula <- sprintf("y ~ %s + homdiag(0 + %s | all)", paste(c(1, fixed), collapse = " + "), penalised)
  fit <- glmmTMB::glmmTMB(as.formula(formula), table, family)
  list(loglik = c(logLik(fit)), variance = glmmTMB::VarCorr(fit)$cond$all[1, 1], predicted = unname(fitted(fit)[1:5]))
}

x <- as.matrix(pima[c("npreg", "glu", "bp", "skin")])
answers <- list(
  fixed_lasso = fit_glmnet(crime[-16], crime$y, 10, c("So", "Time")),
  fixed_net = fit_glmnet(crime[-16], crime$y, 10, c("So", "Time"), alpha = 0.5),
  fixed_logistic = fit_glmnet(pima[-8], pima$type, 0.02, "bp", family = "binomial"),
  unstandardised = fit_glmnet(pima[-8], pima$type, 0.1, family = "binomial", standardize = FALSE),
  binomial = fit_adaptive(pima$type, x, "bp", binomial),
  beta = fit_adaptive(pima$bmi / 100, x, NULL, glmmTMB::beta_family()),
  tweedie = fit_adaptive(pmax(pima$bmi - 25, 0), x, NULL, glmmTMB::tweedie())
)
jsonlite::write_json(answers, "shrinkage.json", auto_unbox = TRUE, digits = I(12))
