//! Who a request belongs to, what that tenant may use, and what it has used.

mod directory;
mod meter;
mod quota;
mod terms;

pub use directory::{Directory, Roster, Tenant, Tenants};
pub use meter::{Estimate, Meter, Settlement};
pub use quota::{OverQuota, QuotaReport};
pub use terms::{QuotaLimits, Terms, check_name};
