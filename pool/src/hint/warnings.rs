//! Who hears of the hints that were ignored.

use hashbrown::HashSet;

use crate::base::{Error, Hint, Reason, Result, Warning, strict_by_default};
use crate::sync::{Arc, Mutex};

pub(crate) type WarningHandler = Arc<dyn Fn(&Warning) + Send + Sync>;

/// What becomes of one device's warnings.
#[derive(Default)]
pub(crate) struct Warnings(Mutex<Audience>);

#[derive(Default)]
struct Audience {
    strict: Option<bool>,
    handler: Option<WarningHandler>,
    /// By single flag, so that there are few however flags are combined.
    told: HashSet<(Reason, Hint)>,
}

impl Warnings {
    /// Fails if warnings are errors.
    pub fn tolerate(&self, warning: &Warning) -> Result<()> {
        let strict = self.0.lock().strict;
        match strict.map_or_else(strict_by_default, Ok)? {
            true => Err(Error::AdapterSpecific(Box::new(warning.clone()))),
            false => Ok(()),
        }
    }

    /// Passes on a warning that says something new. Call it with no lock held.
    pub fn tell(&self, warning: &Warning) {
        let mut audience = self.0.lock();
        let before = audience.told.len();
        match warning.ignored {
            Hint::Advice(advice) => {
                audience
                    .told
                    .extend(advice.iter().map(|flag| (warning.reason, Hint::Advice(flag))));
            }
            prefetch => _ = audience.told.insert((warning.reason, prefetch)),
        }
        if audience.told.len() > before {
            let handler = audience.handler.clone();
            drop(audience);
            log::warn!(target: "streampool", "{warning}");
            handler.inspect(|handler| handler(warning));
        }
    }

    /// A new handler hears of each warning afresh.
    pub fn set_handler(&self, handler: WarningHandler) {
        let mut audience = self.0.lock();
        audience.told.clear();
        let previous = audience.handler.replace(handler);
        // Dropping it runs the user's code.
        drop((audience, previous));
    }

    pub fn set_strict(&self, strict: bool) {
        self.0.lock().strict = Some(strict);
    }
}
