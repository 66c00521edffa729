# Time one peer. Usage: Rscript peers.R REQUEST.json RESPONSE.json
paths <- commandArgs(trailingOnly = TRUE)
request <- jsonlite::read_json(paths[1])
if (!requireNamespace(request$package, quietly = TRUE)) quit(status = 3)
options(na.action = "na.fail")
data <- read.csv(request$data, stringsAsFactors = TRUE)

family <- request$options$family %||% "gaussian"
is_quasi <- startsWith(family, "quasi")
family_name <- switch(family, gamma = "Gamma", inverse_gaussian = "inverse.gaussian", sub("quasi", "", family))
family_call <- as.call(c(as.name(family_name), link = request$options$link))
is_linear <- family == "gaussian" && is.null(request$options$link)
uses_glmmtmb <- family %in% c("beta", "tweedie") || !is.null(request$options$zero_inflation)
if (uses_glmmtmb) suppressWarnings(library(glmmTMB))

fit_model <- function(formula) {
  is_mixed <- grepl("|", formula, fixed = TRUE)
  formula <- as.formula(formula, globalenv())
  inflation <- as.formula(request$options$zero_inflation %||% "~0", globalenv())
  tmb_family <- call(switch(family, negative_binomial = "nbinom2", beta = "beta_family", family))
  eval(if (uses_glmmtmb) bquote(glmmTMB(.(formula), data, .(tmb_family), ziformula = .(inflation)))
       else if (is_mixed && is_linear) bquote(lme4::lmer(.(formula), data, REML = FALSE))
       else if (is_mixed && family == "negative_binomial") bquote(glmmTMB::glmmTMB(.(formula), data, glmmTMB::nbinom2))
       else if (is_mixed) bquote(lme4::glmer(.(formula), data, .(family_call)))
       else if (is_linear) bquote(lm(.(formula), data))
       else if (family == "negative_binomial") bquote(MASS::glm.nb(.(formula), data))
       else bquote(glm(.(formula), .(family_call), data)), globalenv())
}

time_expression <- function(expression) {
  start <- Sys.time()
  value <- suppressMessages(suppressWarnings(expression))
  list(value = value, seconds = as.numeric(Sys.time() - start, units = "secs"))
}

peers <- list(
  MuMIn = function() {
    global_model <- time_expression(fit_model(request$formula))$value
    term_limits <- c(0, request$options$max_terms %||% NA)
    chat <- if (is_quasi) sum(residuals(global_model, "pearson")^2) / df.residual(global_model)
    run <- time_expression(
      if (is_quasi) MuMIn::dredge(global_model, rank = MuMIn::QAICc, chat = chat)
      else MuMIn::dredge(global_model, m.lim = term_limits)
    )
    summed_weights <- MuMIn::sw(run$value)
    list(seconds = run$seconds, models = nrow(run$value), criterion = "AICc",
         importance = as.list(setNames(c(summed_weights), sub("^cond\\((.*)\\)$", "\\1", names(summed_weights)))))
  },
  MASS = function() {
    run <- time_expression(MASS::stepAIC(fit_model(request$formula), trace = 0))
    list(seconds = run$seconds, terms = I(labels(terms(run$value))))
  },
  lme4 = function() {
    eliminate_backward <- function(model) {
      table <- drop1(model)
      best_index <- which.min(table$AIC)
      if (best_index == 1) model else eliminate_backward(update(model, paste(". ~ . -", rownames(table)[best_index])))
    }
    run <- time_expression(eliminate_backward(fit_model(request$formula)))
    list(seconds = run$seconds, terms = I(labels(terms(run$value))))
  },
  glmnet = function() {
    x <- model.matrix(as.formula(request$formula), data)[, -1]
    runs <- lapply(1:4, function(i) time_expression(glmnet::cv.glmnet(x, data$y, foldid = data$fold)))
    list(seconds = median(sapply(runs[-1], `[[`, "seconds")), error = min(runs[[1]]$value$cvm))
  },
  BAS = function() {
    formula <- as.formula(request$formula)
    model_count <- 2^length(labels(terms(formula)))
    run <- time_expression(
      if (is_linear) BAS::bas.lm(formula, data, n.models = model_count, prior = "AIC", modelprior = BAS::uniform(),
                              method = "deterministic")
      else BAS::bas.glm(formula, eval(family_call), data, n.models = model_count, betaprior = BAS::aic.prior(),
                        modelprior = BAS::uniform(), method = "deterministic")
    )
    list(seconds = run$seconds, models = run$value$n.models, criterion = "AIC",
         importance = as.list(setNames(run$value$probne0, run$value$namesx)[-1]))
  }
)

response <- peers[[request$package]]()
if (!is.null(request$best)) {
  best_formula <- sub(" + zi(1)", "", request$best, fixed = TRUE) # glmmTMB takes zero inflation as a separate argument
  response$best_loglik <- c(logLik(time_expression(fit_model(best_formula))$value))
}
jsonlite::write_json(response, paths[2], auto_unbox = TRUE, digits = NA)
