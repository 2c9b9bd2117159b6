//! The part of the library's `util` that the modules under test import.

pub mod sync;

pub mod error {
    pub type Result<T> = std::result::Result<T, Error>;

    #[derive(Clone, Debug, Eq, PartialEq)]
    pub enum Error {
        Closed,
        SyncFailed,
    }

    impl Error {
        pub fn closed() -> Self {
            Self::Closed
        }
    }

    impl std::fmt::Display for Error {
        fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(formatter, "{self:?}")
        }
    }
}
