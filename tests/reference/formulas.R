# Writes formulas.csv, a simulated table, and formulas.json, what lm makes of each formula on it.
invisible(Sys.setlocale("LC_COLLATE", "C"))
set.seed(1)
n <- 120
data <- data.frame(
  y = rnorm(n, 10), x = runif(n, 1, 5), z = rnorm(n), k = sample(1:4, n, TRUE), Solar.R = runif(n, 10, 300),
  `odd name` = rnorm(n), a = sample(c("lo", "Mid", "hi"), n, TRUE), b = sample(c("u", "v"), n, TRUE),
  c = sample(c("p", "q", "none"), n, TRUE), flag = runif(n) > 0.5, check.names = FALSE
)
write.csv(format(data, digits = 4, trim = TRUE, justify = "none"), "formulas.csv", row.names = FALSE, quote = FALSE)
data <- read.csv("formulas.csv", check.names = FALSE)

formulas <- c(
  "y ~ 1", "y ~ .", "y ~ . - x - a", "y ~ x * z", "y ~ z:x + x", "y ~ (x + z + a)^2", "y ~ (x + a + b)^3 - x:a:b",
  "y ~ a * b * c", "y ~ a / b", "y ~ a / x", "y ~ (a + b) / x", "y ~ b + x %in% b", "y ~ a + a:b + a:b:x", "y ~ x:a",
  "y ~ a:x + b:x", "y ~ 0 + a", "y ~ a + b - 1", "y ~ -1 + x + a * b", "y ~ 0 + a:b", "y ~ 0 + x:a + b",
  "y ~ x + 0 + 1", "y ~ I(k^2) + k", "y ~ I(x*z) + I(x/z)", "y ~ I(-x^2 + 1e-3*z)", "y ~ I(x - mean(x))",
  "y ~ I((x - 1)**2)", "y ~ I(x > 2)", "y ~ I(a == 'hi') + x", "y ~ I(k %% 2) + I(k %/% 2)", "y ~ I(x > 2 & z < 0)",
  "log(y) ~ log(Solar.R) + sqrt(x)", "y ~ log(x, 2) + log10(Solar.R) + log1p(k)", "y ~ log(x, base = 10)",
  "y ~ exp(z) + abs(z)", "y ~ scale(x) * scale(z)", "y ~ scale(x, scale = FALSE)", "y ~ poly(x, 3)",
  "y ~ poly(x, 1) + z", "y ~ poly(x, degree = 2) * a", "y ~ poly(x, 2, raw = TRUE)", "y ~ factor(k)",
  "y ~ as.factor(k) * b", "y ~ factor(k, levels = c(4, 3, 2, 1))", "y ~ relevel(factor(a), ref = 'lo')",
  "y ~ flag * x", "y ~ `odd name` * a", "y ~ I(`odd name`^2)", "y ~ x + offset(z)", "y ~ x + offset(z) + offset(log(k))",
  "y / k ~ x", "I(y - z) ~ a", "y ~ ifelse(z > 0, z, 0) + pmin(x, 3)", "y ~ sin(2 * pi * x) + cos(2*pi*x)", "y ~ x + x + x:x"
)
answers <- lapply(formulas, function(formula) {
  model <- lm(as.formula(formula), data)
  list(formula = formula, terms = I(labels(terms(model))), coefficients = as.list(coef(model)),
       predicted = unname(fitted(model)[1:3]))
})
writeLines(c("[", paste(sapply(answers, jsonlite::toJSON, auto_unbox = TRUE, digits = I(12)), collapse = ",\n"), "]"),
           "formulas.json")
