//! Macros that declare each item once, for Rust and for the check against `ze_api.h`.

/// Declares opaque handles.
macro_rules! handles {
    ($($name:ident),* $(,)?) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub usize);
    )*};
}

/// Declares constants, and `$list` with their names.
macro_rules! constants {
    ($list:ident; $($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*
        pub const $list: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

/// Declares structures, each after the `stype` and `pNext` that they all start with.
macro_rules! structures {
    ($($name:ident = $stype:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { pub stype: u32, pub pNext: *mut void, $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: integers, arrays of them and raw pointers can all be zero.
                    Self { stype: $stype, ..unsafe { std::mem::zeroed() } }
                }
            }
        )*

        /// Each structure's name and size.
        pub const STRUCTURES: &[(&str, usize)] = &[$((stringify!($name), size_of::<$name>())),*];

        /// Each field's structure, name, offset and size.
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[$($((
            stringify!($name),
            stringify!($field),
            std::mem::offset_of!($name, $field),
            size_of::<$type>(),
        ),)*)*];
    };
}

/// Declares `Api`, with a method for each function that turns its status into a result.
macro_rules! functions {
    ($($name:ident($($arg:ident: $type:ty),* $(,)?);)*) => {
        /// The loader's functions. One that it lacks fails as `Unsupported`.
        pub struct Api {
            $($name: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        /// Each function's name and parameter types.
        pub const FUNCTIONS: &[(&str, &[&str])] =
            &[$((stringify!($name), &[$(stringify!($type)),*])),*];

        impl Api {
            /// # Safety
            ///
            /// `library` is a Level Zero loader.
            pub(crate) unsafe fn resolve(library: &'static libloading::Library) -> Self {
                // SAFETY: the types are those of the header, and the library is never unloaded.
                unsafe { Self { $($name: library.get(stringify!($name)).ok().map(|f| *f),)* } }
            }

            $(
                pub unsafe fn $name(&self, $($arg: $type),*) -> DriverResult<()> {
                    let name = stringify!($name);
                    let Some(function) = self.$name else {
                        return Err(DriverError::unsupported(name, "the loader is too old"));
                    };
                    // SAFETY: the caller keeps the specification's rules for this function.
                    crate::status::check(name, unsafe { function($($arg),*) })
                }
            )*
        }
    };
}
