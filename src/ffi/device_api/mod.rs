//! The device API's calls on the host. A caller's kernels are compiled against its own header, so
//! every struct is read and written in the layout of that header's release.

mod dev_comm;
mod properties;
mod release;
mod requirements;
mod teams;

pub use teams::Team;
