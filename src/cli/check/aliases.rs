//! Whether each alias leads to models that the fleet has.

use std::sync::Arc;

use super::problem::Problem;
use crate::schedule::Scheduler;

/// The private router has no pools, so it does not know the `pooled` models.
pub fn problems(scheduler: &Scheduler, pooled: &[Arc<str>]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for alias in scheduler.aliases().all() {
        let problem = |error, fix| Problem::new(format!("alias {}", alias.name), error, fix);
        let error = scheduler.alias_error(alias);
        problems.extend(error.map(|error| problem(error, "rename the alias")));
        let error = scheduler.unknown_targets_error(alias, pooled);
        let fix = "correct the name, start that model's engines, or give it the weight 0";
        problems.extend(error.map(|error| problem(error, fix)));
    }
    problems
}
