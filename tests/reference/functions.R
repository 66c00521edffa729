# Writes functions.json: R's value of each expression on a small table, and R's expansion of each right side.
# An expression has no value if R raises an error, or gives anything but one finite value or matrix row for each row.
invisible(Sys.setlocale("LC_COLLATE", "C"))
data <- data.frame(
  x = c(0.15, 0.25, 0.65, 1.5, 2.5, 2.675, 1000, 8),  # halves, and powers of 2 and 10
  z = c(-2.5, -0.5, 0, 0.5, 0.5, 1, -1.45, 35),  # negative values, zero and a tie
  p = c(0.1, 0.3, 0.5, 0.05, 0.999, 0.7, 0.3, 0.125),
  k = c(0L, 1L, 2L, 10L, 2L, 1L, 0L, -3L),
  flag = c(TRUE, FALSE, TRUE, TRUE, FALSE, TRUE, FALSE, FALSE),
  a = c("lo", "Mid", "hi", "lo", "hi", "Mid", "lo", "it's"),
  code = c("1", "2", "10", "1", "2", "10", "1", "2")
)

# Returns `template` with each %s replaced by every combination of the other arguments.
expand <- function(template, ...) do.call(sprintf, c(template, expand.grid(..., stringsAsFactors = FALSE)))

operands <- c("x", "z", "k", "flag", "a", "factor(k)", "cbind(p, z)")
unary <- c(
  "log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sign", "floor", "ceiling", "trunc", "round", "sin",
  "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "plogis", "qlogis", "I",
  "offset", "scale", "poly", "factor", "as.factor", "as.numeric", "c", "cbind", "pmin", "pmax"
)
operators <- c("+", "-", "*", "/", "^", "%%%%", "%%/%%", "<", "<=", ">", ">=", "==", "!=", "&", "|", "%%in%%")
pairs <- c(
  "x %s z", "z %s k", "z %s -2", "x %s 0.05", "k %s flag", "k %s TRUE", "flag %s 1", "a %s 'lo'", "factor(k) %s 2",
  "cbind(p, z) %s x", "k %s c(1, 2)", "x %s log(-1)"
)
summaries <- c("mean", "median", "sd", "min", "max")
expressions <- c(
  expand("%s(%s)", unary, c(operands, "p", "x = p", "p, 2")), "acosh(x + 1)",
  expand("%s%s", c("-", "+", "!"), operands),
  unlist(lapply(pairs, function(pair) sprintf(pair, sprintf(operators)))),
  expand("x - %s(%s)", summaries, c(
    operands, "z, 0.25", "z, 100", "z, TRUE", "z, na.rm = TRUE", "z, na = TRUE", "na.rm = F, x = z", "z, x, -9", "2",
    "log(z)", "z, foo = 1"
  )),
  expand("x - mean(z, %s%s)", c("", "trim = ", "t = "), c("-1", "0.1", "0.125", "0.49", "0.5", "c(0.1, 0.2)")),
  expand("log(%s, %s)", c("x", "x = x", "cbind(x, p)"), c("10", "2", "b = 3", "base = 0.5", "p", "1", "-2", "Inf")),
  expand("floor(log(%s))", c("x, 10", "x, 2", "base = 10, x", "10^k, 10", "2^(k + 19), 2", "3^abs(k), 3")),
  expand("round(%s, %s)", c("x", "z", "-x", "x * 100", "p / 10", "x * 1e14", "flag", "cbind(x, z)"),
         c("1", "2", "-1", "digits = 3", "d = 1.5", "k", "TRUE", "20")),
  expand("%s(p, %s)", c("plogis", "qlogis"), c(
    "1, 2", "scale = 2", "s = x", "loc = z", "lo = 1", "lower.tail = FALSE", "1, 2, FALSE", "log.p = TRUE", "0, -1"
  )),
  "plogis(q = z)", "qlogis(p = p)", "offset(object = z)", "offset(o = z)",
  expand("%s(%s)", c("pmin", "pmax"), c(
    "x, z, 1", "0, z", "flag, k", "flag, z > 0", "z, 0, na.rm = TRUE", "z, na = TRUE", "z, Inf", "cbind(p, z), x",
    "x, cbind(p, z)", "a, 'j'", "log(z), 0", "z, c(1, 2)"
  )),
  expand("scale(%s, %s)", c("z", "flag", "cbind(x, z)", "poly(z, 2, raw = TRUE)"), c(
    "FALSE", "TRUE, FALSE", "F, F", "1", "0, 2", "scale = 1", "s = FALSE", "cen = c(1, 2)", "scale = c(2, 4)",
    "center = median(z)", "scale = 2 * sd(z)", "scale = 0", "center = x"
  )),
  expand("poly(%s, %s)", c("z", "k", "flag", "scale(p)", "x = p"), c(
    "3", "degree = 2", "deg = 2", "2, raw = TRUE", "raw = 1, 3", "2, TRUE", "2, r = TRUE", "2.5", "0", "7",
    "x, degree = 2", "2, simple = TRUE", "2, coefs = NULL"
  )),
  expand("ifelse(%s, %s)", c("flag", "z", "z > 0", "TRUE", "log(z)", "a", "cbind(p, z) > 0.2"), c(
    "x, z", "1, 0", "TRUE, flag", "a, 'other'", "'many', k", "no = 1, yes = x", "n = 1, x", "log(z) + 1, 0", "x, NA",
    "factor(a), 0", "cbind(x, z), 0", "x", "mean(log(z)), 0"
  )),
  expand("factor(%s)", c(
    "k, c(10, 2, 1, 0, -3)", "k, levels = 10:-3", "k, lev = -3:10", "k, l = -3:10", "k, levels = 0:2", "k, c(0, 0:10)",
    "k, labels = c('v', 'w', 'x', 'y', 'z')", "k, labels = c('v', 'w', 'w', 'y', 'v')", "k, labels = 'L'",
    "k, lab = 5:1", "k, labels = 1:2", "flag, c(TRUE, FALSE)", "flag, c(1, 0)", "flag, c('TRUE', 'FALSE'), c('y', 'n')",
    "flag, labels = c('n', 'y')", "code, c(1, 2, 10)", "a, c('lo', 'Mid', 'hi', 'it\\'s')", "k, ordered = TRUE",
    "k, ordered = FALSE", "k, exclude = 99", "k, nmax = 9", "round(z)", "x * 0.1 * 3", "factor(k, -3:10)", "z > 0"
  )),
  expand("relevel(%s, %s)", c("factor(k)", "factor(a)", "factor(flag)", "factor(k, 10:-3)", "as.factor(code)", "k"),
         c("2", "ref = 1", "r = 3", "0", "10", "2.5", "'2'", "'hi'", "'TRUE'", "TRUE", "c(1, 2)")),
  expand("as.numeric(%s)", c("code", "factor(code)", "factor(a)", "relevel(factor(k), 3)", "scale(z)", "z > 0")),
  expand("%s %%in%% %s", c("k", "flag", "code", "a", "p * 3", "factor(flag)"), c(
    "c(0, 2)", "1:2", "c(TRUE)", "c('1', 'lo')", "c(1, 'hi', TRUE)", "c(0.3, 0.9, 1.5)", "z", "c(c(-3, 10), 0.5:2)"
  )),
  expand("cbind(%s)", c("x, 1", "yes = k, no = 10 - k", "flag, x", "cbind(x, z), p", "x, deparse.level = 0", "x, 1:2")),
  "-z^2", "2^-k", "2^p^2", "-k %% 3", "x ** 2", "!z > 0", "!flag & z > 0 | k == 2", "x / 2 * z", "x - z - k", "k %/% 2 * 2",
  "0 < z < 1", "z<-1", "flag && flag", "x * pi", "x * T + F", "x + 1L", "x * 1e-3 + .5", "code == 1", "code != k",
  "flag == 'TRUE'", "a == \"it's\"", "a == '\\u006co'", "factor(a) == a", "k:2", "poly(z, 1) > 0",
  "cbind(x, z) * poly(p, 2)", "cbind(x, z) * poly(p, 3)", "poly(z, 1) * poly(p, 2)", "x - mean(c(x, z))"
)

evaluate <- function(text) {
  value <- tryCatch(suppressWarnings(eval(str2lang(text), data)), error = function(error) NULL)
  if (is.null(value) || NROW(value) != nrow(data) || anyNA(value) || any(is.infinite(value))) return(NA)
  if (is.character(value) || is.factor(value)) {
    value <- factor(value)
    return(list(levels = I(levels(value)), codes = as.integer(value) - 1))
  }
  as.vector(value)  # column by column
}

right_sides <- c(
  expand("%s %s %s", c("a", "(a + b)", "a:b", "a * b"), c("+", "-", "*", ":", "/", "%in%"), c("b", "(b + c)", "c:a", "c/d")),
  "a^2", "(a + b + c)^2", "(a * b + c)^2", "(a + b:c + d)^3", "(a + b)^2:c", "a - 0", "a - 1 + 1", "0 + a - 0", "-a + b",
  "a + (b - 1)", "a - (b - 1)", "a * (b - 1)", "a:(b + 0)", "(a + b - 1)^2", "a - a + a", "a + b - (a - b)", "+a + -1"
)
expand_terms <- function(text) {
  expanded <- terms(as.formula(paste("y ~", text)))
  list(intercept = attr(expanded, "intercept") == 1, labels = I(labels(expanded)))
}

format_object <- function(keys, compute) {
  encode <- function(value, ...) jsonlite::toJSON(value, auto_unbox = TRUE, ...)
  values <- sapply(keys, function(key) encode(compute(key), digits = I(12)))
  paste0("{\n", paste0(sapply(keys, encode), ":", values, collapse = ",\n"), "\n}")
}
writeLines(c(
  paste0('{"data":', jsonlite::toJSON(as.list(data), digits = NA), ","),
  paste0('"values":', format_object(unique(expressions), evaluate), ","),
  paste0('"terms":', format_object(right_sides, expand_terms), "}")
), "functions.json")
