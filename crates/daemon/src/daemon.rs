//! What the event loop and the work queue share.

use crate::auto::subscriptions::Subscriptions;
use crate::groups::state::Shared;
use crate::rules::Rules;

pub struct Daemon {
    pub state: Shared,
    pub rules: Rules,
    pub auto: Subscriptions,
}
