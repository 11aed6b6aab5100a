//! Writes places as NCCL's topology XML.

use oxccl_net::Properties;

use super::place::PciPlace;

/// An element's name, and its attributes as they are written.
type Tag = (&'static str, String);

/// NCCL reads only `version` 1, and RCCL only 2.
pub fn xml(version: u32, gpus: &[PciPlace], nics: &[(PciPlace, &Properties)]) -> String {
    let gpus = gpus.iter().map(|place| path(place, [("gpu", String::new())]));
    let nics = nics.iter().map(|(place, Properties { name, port, megabits, .. })| {
        let name = name.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;");
        let attributes = format!(r#" name="{name}" port="{port}" speed="{megabits}""#);
        path(place, [("nic", String::new()), ("net", attributes)])
    });
    let mut paths: Vec<_> = gpus.chain(nics).collect();
    paths.sort();
    paths.dedup();
    let mut text = format!("<system version=\"{version}\">\n");
    write_level(&paths, 0, &mut text);
    text + "</system>\n"
}

/// The elements from a `<cpu>` down to `inner`.
fn path(place: &PciPlace, inner: impl IntoIterator<Item = Tag>) -> Vec<Tag> {
    let cpu = ("cpu", format!(r#" numaid="{}""#, place.numa.map_or(-1, i64::from)));
    let switch = |bus| ("pci", format!(r#" busid="{bus}" class="0x060400""#));
    let device = place.bus.iter().map(|bus| ("pci", format!(r#" busid="{bus}""#)));
    [cpu].into_iter().chain(place.switches.iter().map(switch)).chain(device).chain(inner).collect()
}

/// `paths` are sorted, and equal above `depth`.
fn write_level(paths: &[Vec<Tag>], depth: usize, text: &mut String) {
    let indent = "  ".repeat(depth + 1);
    for group in paths.chunk_by(|a, b| a[depth] == b[depth]) {
        let (name, attributes) = &group[0][depth];
        if group[0].len() == depth + 1 {
            *text += &format!("{indent}<{name}{attributes}/>\n");
        } else {
            *text += &format!("{indent}<{name}{attributes}>\n");
            write_level(group, depth + 1, text);
            *text += &format!("{indent}</{name}>\n");
        }
    }
}
