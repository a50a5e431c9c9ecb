//! The decoder's error, with the path to the member at fault.

use std::fmt;

/// Why some bytes are not the message asked for, and where.
#[derive(Debug)]
pub struct DecodeError(Box<Details>);

#[derive(Debug)]
struct Details {
    path: String,
    cause: String,
    malformed: bool,
    in_contract: bool,
}

impl DecodeError {
    #[cold]
    pub(super) fn new(cause: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            path: String::new(),
            cause: cause.to_string(),
            malformed: false,
            in_contract: false,
        }))
    }

    #[cold]
    pub(super) fn malformed(cause: impl fmt::Display) -> Self {
        let mut error = Self::new(format_args!("malformed CBOR: {cause}"));
        error.0.malformed = true;
        error
    }

    /// Puts `step` in front of the path as the error travels outwards.
    #[cold]
    pub(super) fn under(mut self, step: impl fmt::Display) -> Self {
        self.0.path.insert_str(0, &step.to_string());
        self
    }

    pub(super) fn in_contract(mut self) -> Self {
        self.0.in_contract = true;
        self
    }

    /// Whether the fault is in a contract. A body that is cut short inside one does not count.
    pub fn is_bad_contract(&self) -> bool {
        self.0.in_contract && !self.0.malformed
    }
}

impl From<minicbor::decode::Error> for DecodeError {
    fn from(error: minicbor::decode::Error) -> Self {
        Self::malformed(error)
    }
}

/// The text that follows the message's kind: `.status.load: ...`.
impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.0.path, self.0.cause)
    }
}

impl std::error::Error for DecodeError {}
