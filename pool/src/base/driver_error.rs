//! A driver's status code, translated.

use std::borrow::Cow;

use super::error::Result;

/// The result of a back-end call.
pub type DriverResult<T> = Result<T, DriverError>;

/// What a failed driver call means for the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriverErrorKind {
    /// The device has too little memory. The pool reclaims and tries again.
    OutOfMemory,
    /// The device or driver lacks the feature.
    Unsupported,
    /// The device is gone, or its context is unusable.
    DeviceLost,
    /// The driver has shut down, as it does at exit. Frees then succeed and do nothing.
    ShutDown,
    /// Any other failure.
    Other,
}

/// A failed driver call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {message} (status {code})")]
#[non_exhaustive]
pub struct DriverError {
    /// What the failure means for the pool.
    pub kind: DriverErrorKind,
    /// The function that failed, in the vendor's spelling.
    pub call: &'static str,
    /// The vendor's status code.
    pub code: i64,
    /// The vendor's name or text for that code.
    pub message: Cow<'static, str>,
}

impl DriverError {
    /// Describes a failure of `call`.
    pub fn new(
        kind: DriverErrorKind,
        call: &'static str,
        code: i64,
        message: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self { kind, call, code, message: message.into() }
    }

    /// Says that the back end cannot do `call`, and why.
    pub fn unsupported(call: &'static str, why: impl Into<Cow<'static, str>>) -> Self {
        Self::new(DriverErrorKind::Unsupported, call, 0, why)
    }
}
