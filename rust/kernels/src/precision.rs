//! The types that weights are stored and packed in.

/// Defines `Precision`, with the name of each.
macro_rules! precisions {
    ($($variant:ident $name:literal,)*) => {
        /// A float type, `Int8`, or one of GGUF's quantised types.
        #[derive(Clone, Copy, PartialEq, Eq, Debug)]
        pub enum Precision {
            $($variant,)*
        }

        impl Precision {
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

precisions! {
    F32 "float32",
    F16 "float16",
    Bf16 "bfloat16",
    Int8 "int8",
    Q4_0 "Q4_0",
    Q4_1 "Q4_1",
    Q5_0 "Q5_0",
    Q5_1 "Q5_1",
    Q8_0 "Q8_0",
    Q4K "Q4_K",
    Q5K "Q5_K",
    Q6K "Q6_K",
    Iq4Nl "IQ4_NL",
    Iq4Xs "IQ4_XS",
}

impl Precision {
    /// Whether it is one of GGUF's quantised types, which are packed only as themselves.
    pub fn has_blocks(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::Bf16 | Self::Int8)
    }
}

/// Compiles a body once for each precision, with `$name` as its unit type. Given two bodies, the
/// second is for the types that have blocks.
macro_rules! for_precision {
    ($precision:expr, |$name:ident| $body:expr) => {
        for_precision!($precision, |$name| $body, $body)
    };
    ($precision:expr, |$name:ident| $floats:expr, $blocks:expr) => {
        for_precision!(
            $precision, $name, $floats, $blocks;
            F32 [$crate::simd::Lanes; $crate::simd::LANES],
            F16 [$crate::formats::floats::F16Line; $crate::simd::LANES],
            Bf16 [$crate::formats::floats::Bf16Line; $crate::simd::LANES],
            Int8 $crate::formats::int8::Int8Unit;
            Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4K Q5K Q6K Iq4Nl Iq4Xs
        )
    };
    (
        $precision:expr, $name:ident, $floats:expr, $blocks:expr;
        $($float:ident $unit:ty),*; $($block:ident)*
    ) => {
        match $precision {
            $($crate::Precision::$float => {
                type $name = $unit;
                $floats
            })*
            $($crate::Precision::$block => {
                type $name = $crate::formats::ggml::$block;
                $blocks
            })*
        }
    };
}
pub(crate) use for_precision;
