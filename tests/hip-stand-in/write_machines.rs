//! `write-machines FOLDER NAME...` makes a root for `OXCCL_SYSFS_ROOT` of each named machine.

#[path = "../../src/topo/fixtures/machines.rs"]
mod machines;

fn main() {
    let mut arguments = std::env::args().skip(1);
    let folder = std::path::PathBuf::from(arguments.next().expect("a folder"));
    for name in arguments {
        machines::named(&name).expect("a known machine").write(&folder.join(name));
    }
}
