# Writes extended.csv, which is simulated here, and extended.json: glmmTMB's answers for it.
suppressWarnings(suppressPackageStartupMessages({ library(glmmTMB); library(MuMIn) }))
options(na.action = "na.fail")
set.seed(1)
n <- 240
d <- data.frame(a = rnorm(n), b = rnorm(n), z = rnorm(n), f = sample(c("p", "q", "r"), n, TRUE), w = sample(3, n, TRUE),
                g = sample(15, n, TRUE), h = sample(8, n, TRUE), trials = sample(4:12, n, TRUE), effort = runif(n, 0.5, 2))
eta <- with(d, 0.5 * a + 0.4 * (f == "q") + rnorm(15, 0, 0.6)[g] + rnorm(8, 0, 0.4)[h] + rnorm(15, 0, 0.3)[g] * a)
kept <- runif(n) > plogis(d$z - 1)
amounts <- function(mean, power, phi)
  rgamma(n, rpois(n, mean^(2 - power) / (phi * (2 - power))) * (2 - power) / (power - 1), 1 / (phi * (power - 1) * mean^(power - 1)))
d$cover <- rbeta(n, 12 * plogis(eta - 1), 12 * plogis(1 - eta))
d$mass <- amounts(exp(eta), 1.5, 1.2)
d$lumps <- amounts(exp(0.5 * d$a), 1.1, 1)
d$fine <- amounts(exp(3 + 0.5 * d$a), 1.7, 0.05)
d$count <- kept * rpois(n, d$effort * exp(1.2 + eta))
d$clumped <- kept * rnbinom(n, 3, mu = exp(1.7 + eta))
d$hits <- kept * rbinom(n, d$trials, plogis(eta))
d$plain <- rbinom(n, 6, plogis(d$a / 2 - 0.5))
write.csv(signif(d[-4], 6) |> cbind(f = d$f), "extended.csv", row.names = FALSE, quote = FALSE)
d <- read.csv("extended.csv", stringsAsFactors = TRUE)

cases <- list()
add <- function(name, formula, family, ...) cases[[name]] <<- list(formula = formula, family = family, ...)
for (random in c(fixed = "", intercept = " + (1 | g)", crossed = " + (1 | g) + (1 | h)", slope = " + (a | g)")) {
  named <- function(name) paste0(name, random)
  on <- function(response) paste0(response, " ~ a + f", random)
  add(named("beta"), on("cover"), "beta")
  add(named("tweedie"), on("mass"), "tweedie")
  for (zi in if (nchar(random) > 10 || grepl("a", random)) "~ z" else c("~ 1", "~ z + f")) {
    add(named(paste("poisson", zi)), paste(on("count"), "+ offset(log(effort))"), "poisson", zero_inflation = zi)
    add(named(paste("negative binomial", zi)), on("clumped"), "negative_binomial", zero_inflation = zi)
    add(named(paste("binomial", zi)), on("cbind(hits, trials - hits)"), "binomial", zero_inflation = zi)
  }
}
add("beta, probit", "cover ~ a + (1 | g)", "beta", link = "probit")
add("beta, cloglog and weights", "cover ~ a * f", "beta", link = "cloglog", weights = "w")
add("tweedie, weights", "mass ~ a + offset(log(effort))", "tweedie", weights = "w")
add("tweedie, square root", "mass ~ f", "tweedie", link = "sqrt")
add("tweedie, low power", "lumps ~ a", "tweedie")
add("tweedie, long series", "fine ~ a", "tweedie")
add("poisson, weights and no intercepts", "count ~ 0 + f + a", "poisson", zero_inflation = "~ 0 + f", weights = "w")
add("poisson, identity", "count ~ f", "poisson", link = "identity", zero_inflation = "~ z * f")
add("binomial, proportions", "I(hits / trials) ~ a", "binomial", link = "probit", zero_inflation = "~ z", weights = "trials")
add("vanishing", "plain ~ a", "poisson", zero_inflation = "~ 1")
add("vanishing, mixed", "plain ~ a + (1 | g)", "poisson", zero_inflation = "~ 1")

control <- glmmTMBControl(optCtrl = list(iter.max = 2000, eval.max = 2000, rel.tol = 1e-13, sing.tol = 1e-20))
fit <- function(case) {
  name <- switch(case$family, beta = "beta_family", negative_binomial = "nbinom2", case$family)
  call <- bquote(glmmTMB(.(as.formula(case$formula)), d, .(as.call(c(as.name(name), link = case$link))),
                         .(as.formula(case$zero_inflation %||% "~ 0")), control = control))
  if (!is.null(case$weights)) call$weights <- as.name(case$weights)
  if (identical(case$link, "identity")) call$start <- list(beta = c(5, 0, 0))
  suppressWarnings(eval(call, globalenv()))
}

# TMB's own Hessian takes coarse steps, so it is recomputed from the exact gradient.
answer <- function(case) {
  model <- fit(case)
  par <- model$fit$par
  beta <- fixef(model)
  coef <- c(beta$cond, setNames(beta$zi, sprintf("zi_%s", names(beta$zi))))
  cov <- solve(numDeriv::jacobian(model$obj$gr, par), tol = 0)[seq_along(coef), seq_along(coef), drop = FALSE]
  predicted <- function(type) {
    estimate <- predict(model, d[1:4, ], type = type, re.form = NA)
    x <- getME(model, "X")[1:4, , drop = FALSE]
    z <- if (length(beta$zi)) getME(model, "Xzi")[1:4, , drop = FALSE] else matrix(0, 4, 0)
    eta <- predict(model, d[1:4, ], type = "link", re.form = NA)
    extra <- if (length(beta$zi)) plogis(drop(z %*% beta$zi)) else 0
    slope <- family(model)$mu.eta(eta)
    slopes <- switch(type, link = cbind(x, 0 * z), conditional = cbind(slope * x, 0 * z),
                     zprob = cbind(0 * x, extra * (1 - extra) * z), response = cbind((1 - extra) * slope * x, -extra * estimate * z))
    unname(cbind(estimate, suppressWarnings(sqrt(rowSums(slopes %*% cov * slopes)))))
  }
  scales <- c(response = "response", link = "link", if (length(beta$zi)) c(conditional = "conditional", inflation = "zprob"))
  found <- list(options = case, loglik = -model$fit$objective, df = length(par), predictions = lapply(scales, predicted),
                fitted = unname(fitted(model)[1:4]),
                shapes = switch(case$family, beta = list(precision = sigma(model)), negative_binomial = list(theta = sigma(model)),
                                tweedie = list(dispersion = sigma(model), power = unname(family_params(model)))))
  se <- suppressWarnings(sqrt(diag(cov)))
  Filter(Negate(is.null), c(found, list(coefficients = Map(c, coef, se))))
}

global <- glmmTMB(count ~ a + b, d, poisson, ~ z + b, control = control)
table <- suppressMessages(suppressWarnings(dredge(global)))
averaged <- summary(model.avg(table))$coefmat.full
names <- sub("^zi\\((.*)\\)$", "zi_\\1", sub("^cond\\((.*)\\)$", "\\1", sub("(Int)", "(Intercept)", rownames(averaged), fixed = TRUE)))
selected <- list(AICc = table$AICc, importance = as.list(setNames(c(sw(table)), sub("^cond\\((.*)\\)$", "\\1", names(sw(table))))),
                 average = setNames(Map(c, averaged[, 1], averaged[, 2]), names))
jsonlite::write_json(list(models = lapply(cases, answer), selected = selected), "extended.json", auto_unbox = TRUE, digits = I(10), na = "null")
