//! What reaches what and how fast, and what that says of the ports. Nothing here does any I/O.

mod judge;
mod problems;
mod rails;
mod results;
mod rounds;
#[cfg(test)]
mod tests;
mod text;

pub use self::judge::judge;
pub use self::problems::{describe, on_hosts};
pub use self::rails::{arrange, choose_transport};
pub use self::results::{Host, Matrix, Place};
pub use self::rounds::{across_rails, along_rails};
