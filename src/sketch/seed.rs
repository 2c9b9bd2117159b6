//! The hash seed of a sketch, and the methods that all seeded sketch types share.

use crate::util::error::{Error, Result};
use crate::util::hash::{hash, hash_with_seed};

/// [`hash_with_seed`], with seed 0 on the constant-folded path of [`hash`].
#[inline]
pub(super) fn hash_item(item: impl AsRef<[u8]>, seed: u64) -> u64 {
    // Out of line, so that callers do not inline a second copy of XXH3.
    #[inline(never)]
    fn hash_seeded_item(item: &[u8], seed: u64) -> u64 {
        hash_with_seed(item, seed)
    }
    if seed == 0 { hash(item) } else { hash_seeded_item(item.as_ref(), seed) }
}

/// Fails if the seeds differ. `operation` completes "cannot ...".
pub(super) fn check_seeds_match(operation: &str, seed: u64, other_seed: u64) -> Result<()> {
    if seed == other_seed {
        return Ok(());
    }
    Err(Error::invalid_input(format!(
        "cannot {operation} sketches with seed {seed} and seed {other_seed}: their hash functions \
         differ; create both with the same seed"
    )))
}

/// Implements `with_seed`, `get_seed` and `try_eq` for a type with a `seed` field and an
/// `is_empty` method. They are inherent methods, so that users need no trait import.
macro_rules! impl_seed_methods {
    ($sketch:ident) => {
        impl $sketch {
            /// Sets the hash seed of an empty sketch; chain it to any constructor. The default is 0.
            /// See [Seeds](crate::sketch#seeds).
            ///
            /// Fails if the sketch is not empty and has a different seed.
            pub fn with_seed(mut self, seed: u64) -> $crate::util::error::Result<Self> {
                if seed != self.seed && !self.is_empty() {
                    return Err($crate::util::error::Error::invalid_input(format!(
                        "cannot change the seed of a non-empty {} from {} to {seed}: its items are \
                         already hashed; call with_seed before the first insert",
                        stringify!($sketch),
                        self.seed
                    )));
                }
                self.seed = seed;
                Ok(self)
            }

            /// The hash seed. The `*_hash` methods expect
            /// [`hash_with_seed`](crate::sketch::hash_with_seed) of the item and this seed.
            pub fn get_seed(&self) -> u64 {
                self.seed
            }

            /// Compares as `==` does, but fails if the seeds differ. `==` then returns false even
            /// if both sketches contain the same items.
            pub fn try_eq(&self, other: &Self) -> $crate::util::error::Result<bool> {
                $crate::sketch::seed::check_seeds_match("compare", self.seed, other.seed)?;
                Ok(self == other)
            }
        }
    };
}
pub(super) use impl_seed_methods;
