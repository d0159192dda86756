//! Whether each alias leads to models that the fleet has.

use std::sync::Arc;

use super::problem::Problem;
use crate::schedule::{AliasError, Scheduler};

/// The private router has no pools, so it does not know the `pooled` models.
pub fn problems(scheduler: &Scheduler, pooled: &[Arc<str>]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for alias in scheduler.aliases().all() {
        let problem = |error, fix| Problem::new(format!("alias {}", alias.name), error, fix);
        let error = scheduler.alias_error(alias);
        problems.extend(error.map(|error| problem(error, "rename the alias")));
        let mut unknown = scheduler.unknown_alias_targets(alias);
        unknown.retain(|model| !pooled.contains(model));
        if !unknown.is_empty() {
            let fix = "correct the name, start that model's engines, or give it the weight 0";
            problems.push(problem(AliasError::UnknownTargets(unknown), fix));
        }
    }
    problems
}
