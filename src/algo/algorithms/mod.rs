//! The algorithms, one in each file. Of two that cost the same, the earlier is chosen.

pub use self::ring::needs_rings;
use super::plan::Algorithm;

macro_rules! algorithms {
    ($(mod $file:ident;)*) => {
        $(mod $file;)*
        pub const ALGORITHMS: &[&Algorithm] = &[$(&$file::ALGORITHM),*];

        /// Unlike a loop over the list, this lets the compiler inline each algorithm's functions.
        #[inline(always)]
        pub fn for_each(mut visit: impl FnMut(&'static Algorithm)) {
            $(visit(&$file::ALGORITHM);)*
        }
    };
}

algorithms! {
    mod local;
    mod one_shot;
    mod two_shot;
    mod tree_by_parts;
    mod tree_on_one_rail;
    mod tree;
    mod ring;
    mod chain;
    mod by_rail;
    mod pairwise;
}
