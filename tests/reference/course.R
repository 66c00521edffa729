# Writes course.json: tests, steps, shrinkage and diagnostics on the bundled data sets.
options(na.action = "na.fail")
bundled <- function(name) na.omit(read.csv(sprintf("../../jaxsel/datasets/%s.csv", name), stringsAsFactors = TRUE))
rows <- function(matrix) lapply(asplit(as.matrix(matrix), 1), function(row) unname(c(row)))
air <- bundled("airquality"); quine <- bundled("quine"); pima <- bundled("pima"); crime <- bundled("uscrime")
sleep <- bundled("sleepstudy"); cbpp <- bundled("cbpp")
tight <- glm.control(1e-14, 100)
answers <- list()

summed <- lm(Days ~ Eth * Age + Sex, quine, contrasts = list(Eth = contr.sum, Age = contr.sum, Sex = contr.sum))
counts <- glm(Days ~ Eth * Age + Sex, poisson, quine, control = tight)
gamma <- glm(Ozone ~ Wind * Temp + Day, Gamma, air, control = tight)
answers$anova <- list(
  sum = rows(car::Anova(summed, type = 3)[2:5, 2:4]), poisson_1 = rows(anova(counts)[-1, c(1, 2, 5)]),
  poisson_2 = rows(car::Anova(counts)[, c(2, 1, 3)]), gamma = rows(car::Anova(gamma, test.statistic = "F")[1:4, 2:4]),
  drop1 = rows(drop1(counts, test = "LRT")[-1, c("Df", "LRT", "Pr(>Chi)", "AIC")]),
  add1 = rows(add1(lm(Ozone ~ Wind + Temp, air), ~ . + Day + Wind:Temp + Day:Wind, test = "F")[-1, c(1, 5, 6)])
)

linear <- lme4::lmer(Reaction ~ Days + I(Days^2) + (Days | Subject), sleep, control = lme4::lmerControl("bobyqa"))
herds <- lme4::glmer(cbind(incidence, size - incidence) ~ factor(period) + log(size) + (1 | herd), cbpp, binomial,
                     control = lme4::glmerControl("bobyqa", tolPwrss = 1e-13))
answers$mixed <- lapply(list(linear = linear, herds = herds), function(model) {
  list(drop1 = rows(drop1(model, test = "Chisq")[-1, c(1, 3, 2)]), leverage = unname(suppressWarnings(hatvalues(model))[1:12]))
})

weighted <- lm(Ozone ~ Wind + Temp, air, weights = Day)
answers$influence <- lapply(list(weighted = weighted, counts = counts, gamma = gamma), function(model) list(
  table = unname(cbind(hatvalues(model), rstudent(model), cooks.distance(model))[1:4, ]),
  dfbeta = unname(dfbeta(model)[1:4, ]),
  residuals = unname(sapply(c("response", "pearson", "deviance"), residuals, object = model)[1:4, ])
))
plain <- lm(Ozone ~ Wind + Temp, air)
errors <- residuals(plain)
watson <- lmtest::dwtest(plain, alternative = "two.sided", exact = FALSE)
answers$diagnostics <- lapply(list(`Shapiro-Wilk` = shapiro.test(errors), `Durbin-Watson` = watson, `Breusch-Pagan` = lmtest::bptest(plain)),
                              function(test) unname(c(test$statistic, test$p.value)))
answers$ks <- unname(suppressWarnings(ks.test(errors, "pnorm", 0, sd(errors)))$statistic)

steps <- function(model, ...) sub("^([-+]) +", "\\1 ", as.character(MASS::stepAIC(model, trace = 0, ...)$anova$Step))
answers$steps <- list(
  backward = steps(lm(y ~ ., crime)), both = steps(glm(type ~ .^2, binomial, pima), direction = "both", k = log(200)),
  forward = steps(lm(Days ~ 1, quine), scope = ~ (Eth + Sex + Age + Lrn)^2, direction = "forward")
)

net <- function(x, y, lambda, ...) {
  fit <- glmnet::glmnet(model.matrix(~., x)[, -1], y, lambda = lambda * c(8, 4, 2, 1), thresh = 1e-22, maxit = 1e7, ...)
  unname(as.matrix(coef(fit))[, 4])
}
labels <- seq_len(nrow(crime)) %% 5 + 1
validated <- glmnet::cv.glmnet(as.matrix(crime[-16]), crime$y, foldid = labels, thresh = 1e-16, maxit = 1e7,
                               lambda = glmnet::glmnet(as.matrix(crime[-16]), crime$y)$lambda)
ridge <- MASS::lm.ridge(y ~ ., crime, lambda = c(0.5, 3))
answers$shrink <- list(
  lasso = net(crime[-16], crime$y, 10), net = net(crime[-16], crime$y, 10, alpha = 0.3, weights = crime$Pop),
  origin = net(crime[-16], crime$y, 10, alpha = 0.5, intercept = FALSE)[-1],
  logistic = net(pima[-8], pima$type, 0.02, family = "binomial"),
  poisson = net(quine[-5], quine$Days, 0.5, family = "poisson", alpha = 0.5),
  cv = list(strength = validated$lambda.min, one_se = validated$lambda.1se, error = validated$cvm[1:40], se = validated$cvsd[1:40]),
  ridge = unname(coef(ridge)[2, ])
)
gcv <- MASS::lm.ridge(y ~ ., crime, lambda = 47 * 10^seq(3, -6, length.out = 100))
answers$shrink$gcv <- unname(gcv$GCV)
pima$all <- 1
slopes <- glmmTMB::glmmTMB(type ~ 1 + homdiag(0 + npreg + glu + bp + bmi + age | all), pima, binomial)
answers$shrink$adaptive <- list(loglik = c(logLik(slopes)), coefficients = unname(c(glmmTMB::fixef(slopes)$cond, unlist(glmmTMB::ranef(slopes)$cond))))

jsonlite::write_json(answers, "course.json", auto_unbox = TRUE, digits = I(12))
