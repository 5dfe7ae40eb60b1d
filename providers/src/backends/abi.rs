//! The C declarations that the back ends make by hand, as data that a test compares with the
//! vendors' headers. Not a stable interface.

use std::ffi::c_void;

/// Everything that one back end declares.
#[derive(Clone, Debug, Default)]
pub struct Declarations {
    /// Its macros and enumerators.
    pub constants: Vec<Constant>,
    /// Its structs.
    pub layouts: Vec<Layout>,
    /// Its functions.
    pub functions: Vec<Function>,
}

/// A macro or an enumerator.
#[derive(Clone, Debug)]
pub struct Constant {
    /// The C name.
    pub name: &'static str,
    /// The declared value.
    pub value: i128,
}

/// A struct.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The C name.
    pub name: &'static str,
    /// The size in bytes.
    pub size: usize,
    /// The alignment in bytes.
    pub align: usize,
    /// Every field.
    pub fields: Vec<Field>,
}

/// A field of a struct.
#[derive(Clone, Debug)]
pub struct Field {
    /// The C name.
    pub name: &'static str,
    /// The offset in bytes.
    pub offset: usize,
    /// The size in bytes.
    pub size: usize,
}

/// A function, with each type given as its [shape](CType::shape).
#[derive(Clone, Debug)]
pub struct Function {
    /// The symbol.
    pub name: &'static str,
    /// The types of the arguments.
    pub arguments: Vec<String>,
    /// The type of the result.
    pub result: String,
}

/// A type with a counterpart in C.
pub trait CType {
    /// What matters of the type in a call: `void` (an incomplete struct too), `intN` for an
    /// integer or an enum of N bytes, `structN`, `*` before what a pointer points at, and
    /// `*fn(arguments)result`.
    fn shape() -> String;
}

macro_rules! shapes {
    ($($type:ty => $shape:literal),*) => {
        $(impl CType for $type {
            fn shape() -> String {
                $shape.to_owned()
            }
        })*
    };
}

shapes!(() => "void", c_void => "void", bool => "int1", i8 => "int1", u8 => "int1");
shapes!(i16 => "int2", u16 => "int2", i32 => "int4", u32 => "int4", i64 => "int8", u64 => "int8");

impl CType for usize {
    fn shape() -> String {
        format!("int{}", size_of::<Self>())
    }
}

impl CType for isize {
    fn shape() -> String {
        usize::shape()
    }
}

impl<T: CType> CType for *const T {
    fn shape() -> String {
        format!("*{}", T::shape())
    }
}

impl<T: CType> CType for *mut T {
    fn shape() -> String {
        <*const T>::shape()
    }
}

macro_rules! callbacks {
    ($(($($argument:ident),*))*) => {$(
        impl<R: CType, $($argument: CType),*> CType for unsafe extern "C" fn($($argument),*) -> R {
            fn shape() -> String {
                format!("*fn({}){}", [$($argument::shape()),*].join(","), R::shape())
            }
        }

        impl<R: CType, $($argument: CType),*> CType
            for Option<unsafe extern "C" fn($($argument),*) -> R>
        {
            fn shape() -> String {
                <unsafe extern "C" fn($($argument),*) -> R>::shape()
            }
        }
    )*};
}

callbacks!((A)(A, B)(A, B, C)(A, B, C, D));
