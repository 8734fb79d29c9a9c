//! The part of `ze_api.h` that the back end uses, under the header's names. Public only for the
//! test driver, whose tests compile every item here against the real header.
#![allow(missing_docs, non_camel_case_types, non_snake_case)]
#![allow(clippy::missing_safety_doc, clippy::too_many_arguments)]

#[macro_use]
mod declare;
mod functions;
mod types;

pub use functions::*;
pub use types::*;
