# lmerTest's coefficients, tests and intervals for the cases of tests/test_mixed_inference.py.
suppressMessages(library(lmerTest))
set.seed(1)
n <- 160
plot <- sample(24, n, TRUE, prob = 1:24)
data <- data.frame(plot = plot, site = (plot - 1) %/% 3, year = sample(5, n, TRUE))
data$habitat <- c("bog", "fen", "heath")[c(1, 1, 1, 2, 2, 2, 3, 3)][data$site + 1]
data$f <- sample(c("a", "b", "c"), n, TRUE, prob = 3:1)
data$sex <- sample(c("female", "male"), n, TRUE)
data$x <- round(rnorm(n, 3), 2)
data$altitude <- round(rnorm(8, 500, 100))[data$site + 1]
data$w <- sample(3, n, TRUE)
data$noise <- round(data$x + rnorm(n), 3)
data$y <- round(with(data, 0.4 * x + (f == "b") + rnorm(8)[site + 1] + rnorm(8, 0, 0.5)[site + 1] * (x - 3) +
  rnorm(24, 0, 0.7)[plot] + rnorm(5, 0, 0.7)[year] + rnorm(n)), 3)
data$h <- ifelse(data$f == "a", "p", sample(c("p", "q"), n, TRUE))
write.csv(data, "mixed_inference.csv", row.names = FALSE, quote = FALSE)

cases <- list(
  intercept = list(formula = "y ~ altitude + x + f + (1 | site)"),
  single_term = list(formula = "y ~ habitat + (1 | site)"),
  slope = list(formula = "y ~ x * habitat + (x | site)"),
  uncorrelated = list(formula = "y ~ x + altitude + (x || site)"),
  crossed = list(formula = "y ~ f * sex + habitat + (1 | site) + (1 | year)"),
  nested = list(formula = "y ~ habitat * f + x + (1 | site/plot)"),
  three_way = list(formula = "y ~ habitat * sex * x + (1 | plot)"),
  polynomial = list(formula = "y ~ poly(x, 2) * sex + (1 | site)", types = 1:2),
  no_intercept = list(formula = "y ~ 0 + habitat + x + (1 | site)"),
  weighted = list(formula = "y ~ habitat + x + offset(w / 2) + (1 | site)", weights = "w"),
  singular_by_ml = list(formula = "noise ~ x + habitat + (1 | site)"),
  singular = list(formula = "x ~ altitude + f + (1 | site)"),
  singular_slope = list(formula = "y ~ altitude + x + (x | year)"),
  empty_cell = list(formula = "y ~ f * h + altitude + (1 | site)", types = 1:2),
  ml = list(formula = "y ~ habitat + x + (x | site)", reml = FALSE)
)
control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
by_row <- function(table, columns) lapply(split(as.data.frame(table)[columns], rownames(table)), unlist, use.names = FALSE)
test_columns <- c("NumDF", "F value", "Pr(>F)", "DenDF")

answers <- lapply(cases, function(case) {
  model <- eval(bquote(lmer(.(as.formula(case$formula)), data, weights = .(if (length(case$weights)) quote(w)),
    REML = .(!isFALSE(case$reml)), control = control)))
  types <- if (is.null(case$types)) 1:3 else case$types
  list(
    arguments = case[names(case) != "types"],
    singular = isSingular(model),
    coefficients = by_row(coef(summary(model)), c("Estimate", "Std. Error", "df", "Pr(>|t|)")),
    anova = setNames(lapply(types, function(type) by_row(anova(model, type = type), test_columns)), types),
    drop1 = by_row(drop1(model), test_columns),
    means = unname(as.matrix(contest(model, model.matrix(model)[1:3, ], joint = FALSE)[c("lower", "upper")]))
  )
})
jsonlite::write_json(answers, "mixed_inference.json", digits = I(8), auto_unbox = TRUE)
