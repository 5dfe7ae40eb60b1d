//! Declaring a driver's C interface under its C names. With the `abi` feature, each macro also
//! describes what it declares, for a test to compare with the vendor's header.

/// A pointer that is only passed along: a driver's opaque handle, or an address that the CPU may
/// not be able to touch. In C it is `void *`, or a pointer to an incomplete struct.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Handle(pub(crate) usize);

impl Handle {
    pub(crate) const NULL: Self = Self(0);

    /// Exposes a pointer to the driver.
    pub(crate) fn of<T: ?Sized>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance())
    }

    /// A handle that a user has passed in.
    pub(crate) fn non_null(handle: usize) -> crate::traits::Result<Self> {
        let null = || {
            crate::traits::ProviderError::new(
                crate::traits::ErrorKind::InvalidArgument,
                "a null handle",
            )
        };
        (handle != 0).then_some(Self(handle)).ok_or_else(null)
    }

    pub(crate) fn is_null(self) -> bool {
        self == Self::NULL
    }
}

#[cfg(feature = "abi")]
impl crate::backends::abi::CType for Handle {
    fn shape() -> String {
        "*void".to_owned()
    }
}

/// Declares integer constants, and `fn constants()` to describe them.
macro_rules! c_constants {
    ($($(#[$meta:meta])* const $name:ident: $type:ty = $value:expr;)*) => {
        $(
            $(#[$meta])*
            #[allow(non_upper_case_globals)]
            pub(crate) const $name: $type = $value;
        )*

        #[cfg(feature = "abi")]
        pub(crate) fn constants() -> Vec<$crate::backends::abi::Constant> {
            vec![$($crate::backends::abi::Constant { name: stringify!($name), value: $name as i128 }),*]
        }
    };
}

/// Declares structs of integers, raw pointers and [`Handle`]s whose default is all zeros, and
/// `fn layouts()` to describe them.
macro_rules! c_structs {
    ($($(#[$meta:meta])* struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(non_camel_case_types, non_snake_case)]
            pub(crate) struct $name {
                $(pub(crate) $field: $type),*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: zero is a valid integer and a valid raw pointer.
                    unsafe { std::mem::zeroed() }
                }
            }

            #[cfg(feature = "abi")]
            impl $crate::backends::abi::CType for $name {
                fn shape() -> String {
                    format!("struct{}", size_of::<Self>())
                }
            }
        )*

        #[cfg(feature = "abi")]
        pub(crate) fn layouts() -> Vec<$crate::backends::abi::Layout> {
            vec![$($crate::backends::abi::Layout {
                name: stringify!($name),
                size: size_of::<$name>(),
                align: align_of::<$name>(),
                fields: vec![$($crate::backends::abi::Field {
                    name: stringify!($field).trim_start_matches("r#"),
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$type>(),
                }),*],
            }),*]
        }
    };
}

/// Declares a table of functions, with `load` to fill it and `functions` to describe it.
/// A required function is a function pointer, and an optional one an `Option` of that.
macro_rules! c_functions {
    (
        $(#[$meta:meta])*
        struct $table:ident {
            required { $(fn $req:ident($($req_arg:ident: $req_type:ty),* $(,)?) $(-> $req_out:ty)?;)* }
            optional { $(fn $opt:ident($($opt_arg:ident: $opt_type:ty),* $(,)?) $(-> $opt_out:ty)?;)* }
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy)]
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub(crate) $req: unsafe extern "C" fn($($req_arg: $req_type),*) $(-> $req_out)?,)*
            $(pub(crate) $opt: Option<unsafe extern "C" fn($($opt_arg: $opt_type),*) $(-> $opt_out)?>,)*
        }

        impl $table {
            /// Looks up every function.
            ///
            /// # Safety
            ///
            /// Whatever `symbols` finds has the declared signature, and is never unloaded.
            #[allow(clippy::missing_transmute_annotations)]
            pub(crate) unsafe fn load(symbols: &dyn $crate::backends::driver::Symbols) -> $crate::traits::Result<Self> {
                Ok(Self {
                    $($req: match symbols.find(stringify!($req)) {
                        // SAFETY: the caller vouches for the signature.
                        Some(address) => unsafe { std::mem::transmute(address) },
                        None => return Err(symbols.missing(stringify!($req))),
                    },)*
                    // SAFETY: likewise, and `None` is the null pointer on both sides.
                    $($opt: unsafe { std::mem::transmute(symbols.find(stringify!($opt))) },)*
                })
            }

            #[cfg(feature = "abi")]
            pub(crate) fn functions() -> Vec<$crate::backends::abi::Function> {
                use $crate::backends::abi::{CType, Function};
                vec![
                    $(Function {
                        name: stringify!($req),
                        arguments: vec![$(<$req_type>::shape()),*],
                        result: <$crate::backends::driver::c_functions!(@result $($req_out)?)>::shape(),
                    },)*
                    $(Function {
                        name: stringify!($opt),
                        arguments: vec![$(<$opt_type>::shape()),*],
                        result: <$crate::backends::driver::c_functions!(@result $($opt_out)?)>::shape(),
                    },)*
                ]
            }
        }
    };
    (@result) => { () };
    (@result $type:ty) => { $type };
}

pub(crate) use {c_constants, c_functions, c_structs};
