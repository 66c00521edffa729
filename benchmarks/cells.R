# Time R's equivalent of each cell of one row of the matrix. Usage: Rscript cells.R REQUEST.json RESPONSE.json
# Work that would take R minutes is timed in part and extrapolated; `extrapolated` names those cells.
paths <- commandArgs(trailingOnly = TRUE)
request <- jsonlite::read_json(paths[1], simplifyVector = TRUE)
if (!all(sapply(c("MuMIn", "lme4", "MASS", "boot", "glmnet"), requireNamespace, quietly = TRUE))) quit(status = 3)
options(na.action = "na.fail")
data <- read.csv(request$data, stringsAsFactors = TRUE)
is_mixed <- grepl("|", request$formula, fixed = TRUE)
is_linear <- request$family == "gaussian"

fit_model <- function(formula, rows = quote(data)) {
  formula <- as.formula(formula, globalenv())
  eval(if (is_mixed && is_linear) bquote(lme4::lmer(.(formula), .(rows), REML = FALSE))
       else if (is_mixed) bquote(lme4::glmer(.(formula), .(rows), .(request$family)))
       else if (is_linear) bquote(lm(.(formula), .(rows)))
       else bquote(glm(.(formula), .(request$family), .(rows))), globalenv())
}

# Return the median seconds of warm calls of `run`, or those of the first call if it takes more than a second.
time_function <- function(run) {
  time_once <- function() {
    start <- Sys.time()
    suppressMessages(suppressWarnings(run()))
    as.numeric(Sys.time() - start, units = "secs")
  }
  first_seconds <- time_once()
  if (first_seconds > 1) return(first_seconds)
  repeat_count <- if (first_seconds > 0.2) 1 else if (first_seconds > 0.05) 7 else 21
  median(replicate(repeat_count, time_once()))
}

suppress_output <- function(value) suppressMessages(suppressWarnings(value))
global_model <- suppress_output(fit_model(request$formula))
extrapolated <- character()
timings <- list(fit = time_function(function() coef(summary(fit_model(request$formula)))))
is_slow <- timings$fit > 0.2

# Return the seconds of a dredge of `formula`, which has `model_count` models, followed by `postprocess` of its table.
# If that would take more than 4 s, extrapolate from a dredge of the first few terms.
time_dredge <- function(cell, formula, model_count, postprocess) {
  is_complete <- model_count * timings$fit < 4
  if (!is_complete) extrapolated <<- c(extrapolated, cell)
  timed_formula <- if (is_complete) formula else request$candidates[if (is_slow) 3 else 4]
  timed_model_count <- 0
  elapsed <- time_function(function() {
    table <- MuMIn::dredge(fit_model(timed_formula))
    timed_model_count <<- nrow(table)
    postprocess(table)
  })
  elapsed * model_count / timed_model_count
}
timings$dredge <- time_dredge("dredge", request$formula, request$model_count, function(table) {
  list(MuMIn::sw(table), coef(summary(MuMIn::model.avg(table))))
})
timings$predict <- time_dredge("predict", request$formula, request$model_count, function(table) {
  average <- MuMIn::model.avg(MuMIn::get.models(table, TRUE))
  if (is_mixed) predict(average, head(data, 100), re.form = NA, type = "response")
  else predict(average, head(data, 100), se.fit = TRUE, type = "response")
})
replicate_seconds <- time_dredge("bootstrap", request$bootstrap_formula, request$bootstrap_model_count, identity)
timings$bootstrap <- (request$replicate_count + 1) * replicate_seconds
extrapolated <- union(extrapolated, "bootstrap")
timings$compare <- time_function(function() MuMIn::model.sel(lapply(request$candidates, fit_model)))

eliminate_backward <- function(model) {
  table <- drop1(model)
  best_index <- which.min(table$AIC)
  if (best_index == 1) model else eliminate_backward(update(model, paste(". ~ . -", rownames(table)[best_index])))
}
if (is_mixed && is_slow) {
  extrapolated <- c(extrapolated, "step")
  timings$step <- request$step_fit_count * time_function(function() fit_model(request$candidates[4]))
} else {
  timings$step <- time_function(function() {
    if (is_mixed) eliminate_backward(fit_model(request$formula))
    else MASS::stepAIC(fit_model(request$formula), trace = 0)
  })
}

predict_fold <- function(fold_index) {
  is_held_out <- as.integer(data$site) %% 10 == fold_index
  training <<- data[!is_held_out, ]
  predict(fit_model(request$formula, quote(training)), data[is_held_out, ], re.form = NA)
}
if (is_mixed && is_slow) extrapolated <- c(extrapolated, "CV")
timings$CV <- if (is_mixed && is_slow) 11 * time_function(function() predict_fold(0)) else time_function(function() {
  if (is_mixed) list(fit_model(request$formula), lapply(0:9, predict_fold))
  else boot::cv.glm(data, eval(bquote(glm(.(as.formula(request$formula)), .(request$family), data))), K = 10)
})

if (!is_mixed) timings$shrink <- time_function(function() {
  frame <- model.frame(as.formula(request$formula), data)
  coef(glmnet::cv.glmnet(model.matrix(terms(frame), frame)[, -1], model.response(frame), family = request$family))
})

if (requireNamespace("rmarkdown", quietly = TRUE) && rmarkdown::pandoc_available()) {
  table <- suppress_output(MuMIn::dredge(fit_model(request$candidates[3])))
  page <- tempfile(fileext = ".Rmd")
  writeLines(c("---", "title: Report", "---", "```{r}", "knitr::kable(as.data.frame(table))", "plot(table)",
               "barplot(c(MuMIn::sw(table)))", "plot(MuMIn::model.avg(table))", "plot(table$df, table$AICc)",
               "summary(global_model)", "plot(global_model)", "```"), page)
  timings$report <- timings$dredge + time_function(function() rmarkdown::render(page, quiet = TRUE))
  if ("dredge" %in% extrapolated) extrapolated <- c(extrapolated, "report")
}
jsonlite::write_json(list(seconds = timings, extrapolated = I(extrapolated)), paths[2], auto_unbox = TRUE, digits = NA)
