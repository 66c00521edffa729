# Writes features.json, from the package's bundled data sets.
suppressPackageStartupMessages(library(MuMIn))
options(na.action = "na.fail")
bundled <- function(name) na.omit(read.csv(sprintf("../../jaxsel/datasets/%s.csv", name), stringsAsFactors = TRUE))
rows <- function(matrix) lapply(asplit(unclass(as.matrix(matrix)), 1), function(row) unname(c(row)))
quiet <- function(expression) suppressMessages(suppressWarnings(expression))
cement <- bundled("cement")
air <- bundled("airquality")
answers <- list()

global <- lm(y ~ X1 + X2 + X3 + X4, cement)
table <- quiet(dredge(global))
averaged <- model.avg(table)
answers$cement <- list(
  full = rows(summary(averaged)$coefmat.full[, 1:3]), conditional = rows(summary(averaged)$coefmat.subset[, 1:3]),
  confint = rows(confint(averaged)),
  within_4 = rows(summary(model.avg(table, delta < 4))$coefmat.full[, 1:2]),
  sd = rows(summary(model.avg(quiet(dredge(global, beta = "sd"))))$coefmat.full[-1, 1:2]),
  partial_sd = rows(summary(model.avg(quiet(dredge(global, beta = "partial.sd"))))$coefmat.full[-1, 1:2]),
  best_partial_sd = rows(std.coef(lm(y ~ X1 + X2, cement), partial.sd = TRUE)[-1, 1:2])
)

weighted <- lm(Ozone ~ Wind * Temp + offset(Solar.R / 10), air, weights = Day)
fit <- summary(weighted)
answers$weighted <- list(
  coefficients = rows(cbind(coef(fit), confint(weighted))),
  confidence = rows(predict(weighted, air[1:3, ], interval = "confidence", level = 0.9)),
  prediction = rows(quiet(predict(weighted, air[1:3, ], interval = "prediction"))),
  fitted_prediction = rows(quiet(predict(weighted, interval = "prediction"))[1:3, ]),
  criteria = list(AIC = AIC(weighted), AICc = AICc(weighted), BIC = BIC(weighted), R2 = fit$r.squared,
                  adjR2 = fit$adj.r.squared, sigma = fit$sigma, PRESS = sum(rstandard(weighted, type = "predictive")^2))
)

pima <- bundled("pima")
quine <- bundled("quine")
glms <- list(
  probit = glm(type ~ glu + age, binomial("probit"), pima), gamma = glm(Ozone ~ Wind + Temp, Gamma, air),
  quasi = glm(Days ~ Eth + Age, quasipoisson, quine), negative_binomial = MASS::glm.nb(Days ~ Eth + Age, quine)
)
answers$glm <- lapply(glms, function(model) {
  model <- update(model, control = glm.control(1e-14, 200))
  link <- predict(model, se.fit = TRUE)
  list(coefficients = rows(coef(summary(model))), deviance = deviance(model), theta = model$theta %||% 0,
       dispersion = summary(model)$dispersion, link = unname(cbind(link$fit, link$se.fit)[1:3, ]))
})
logistic <- glm(type ~ glu + age + bp, binomial, pima, control = glm.control(1e-14))
answers$logistic <- list(
  Nagelkerke = attr(r.squaredLR(logistic), "adj.r.squared"),
  McFadden = c(1 - logLik(logistic) / logLik(update(logistic, . ~ 1))),
  adjusted = rows(summary(model.avg(quiet(dredge(logistic))))$coefmat.full[, c(1, 3)])
)
counts <- quiet(dredge(glm(Days ~ Eth + Sex + Lrn, poisson, quine), rank = "QAIC", chat = 9))
answers$QAIC <- counts$QAIC

sleep <- bundled("sleepstudy")
cbpp <- bundled("cbpp")
sleep$w <- 1 + seq_len(nrow(sleep)) %% 3
tight <- lme4::lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))
laplace <- lme4::glmerControl("bobyqa", tolPwrss = 1e-13, optCtrl = list(rhoend = 1e-10))
mixed <- list(
  reml = lme4::lmer(Reaction ~ Days + (Days | Subject), sleep, control = tight),
  weighted = lme4::lmer(Reaction ~ Days + (Days || Subject) + offset(3 * w), sleep, weights = w, control = tight),
  binomial = lme4::glmer(cbind(incidence, size - incidence) ~ factor(period) + (1 | herd), cbpp, binomial, control = laplace),
  poisson = lme4::glmer(incidence ~ log(size) + (1 | herd) + (1 | period), cbpp, poisson, control = laplace)
)
answers$mixed <- lapply(mixed, function(model) list(
  loglik = c(logLik(model)), coefficients = rows(coef(summary(model))[, 1:2]),
  components = I(as.data.frame(lme4::VarCorr(model))$sdcor), modes = rows(lme4::ranef(model)[[1]]),
  fitted = unname(fitted(model)[1:12]), R2 = as.list(quiet(r.squaredGLMM(model))[1, ])
))
gamma <- glmmTMB::glmmTMB(Reaction ~ Days + (1 | Subject), sleep, Gamma("log"))
answers$gamma <- list(loglik = c(logLik(gamma)), dispersion = sigma(gamma)^2,
                      coefficients = rows(coef(summary(gamma))$cond[, 1:2]))

jsonlite::write_json(answers, "features.json", auto_unbox = TRUE, digits = I(12))
