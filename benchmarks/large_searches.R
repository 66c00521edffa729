# Time one peer of branch and bound or of the sampler. Usage: Rscript large_searches.R REQUEST.json RESPONSE.json
paths <- commandArgs(trailingOnly = TRUE)
request <- jsonlite::read_json(paths[1], simplifyVector = TRUE)
if (!requireNamespace(request$package, quietly = TRUE)) quit(status = 3)
data <- read.csv(request$data)
formula <- as.formula(request$formula)
get_seconds_since <- function(start) as.numeric(Sys.time() - start, units = "secs")

peers <- list(
  lmSubsets = function() {
    start <- Sys.time()
    setTimeLimit(elapsed = request$timeout)
    result <- try(lmSubsets::lmSubsets(formula, data), silent = TRUE)
    setTimeLimit()
    seconds <- get_seconds_since(start)
    if (seconds >= request$timeout) return(list(seconds = seconds, rss = I(list())))
    if (inherits(result, "try-error")) stop(result)
    rss <- result$submodel$RSS
    list(seconds = seconds, rss = rss[!is.na(rss)])
  },
  BranchGLM = function() {
    library(BranchGLM) # its search looks up the package's functions by name
    start <- Sys.time()
    result <- BranchGLM::VariableSelection(formula, data, "binomial", "logit", metric = "AIC", bestmodels = request$keep,
                                           parallel = TRUE, nthreads = request$threads, showprogress = FALSE)
    list(seconds = get_seconds_since(start), aic = sort(c(result$bestmetrics)))
  },
  BAS = function() {
    # Run chains of increasing length until the error is within `tolerance`. Only the last chain's time is reported.
    for (iterations in round(1e5 * 1.5^(0:6))) {
      set.seed(request$seed + iterations)
      start <- Sys.time()
      result <- BAS::bas.lm(formula, data, prior = "AIC", modelprior = BAS::uniform(), method = "MCMC",
                            MCMC.iterations = iterations, n.models = iterations)
      seconds <- get_seconds_since(start)
      frequency_error <- max(abs(result$probne0.MCMC[-1] - request$exact))
      renormalized_error <- max(abs(result$probne0.RN[-1] - request$exact))
      error <- min(frequency_error, renormalized_error)
      if (error <= request$tolerance) break
    }
    list(seconds = seconds, iterations = iterations, error = error)
  }
)

jsonlite::write_json(peers[[request$package]](), paths[2], auto_unbox = TRUE, digits = NA)
