use super::*;

const PAGE: &str = include_str!("../../../docs/configuration.md");

fn rows_under(heading: &str) -> impl Iterator<Item = &'static str> {
    let section = PAGE.split("\n#").find(|part| part.starts_with(heading)).unwrap();
    section.lines().filter(|line| line.starts_with("| `"))
}

#[test]
fn the_documentation_has_exactly_the_variables_that_transports_honour() {
    let names = rows_under("# Network variables\n").map(|row| row.split('`').nth(1).unwrap());
    assert_eq!(names.collect::<Vec<_>>(), network::HONOURED);
}

#[test]
fn the_documentation_has_exactly_the_rows_of_the_table() {
    let row = |[name, allowed, default, description]: [String; 4]| {
        format!("| `{name}` | {allowed} | {default} | {description} |")
    };
    let expected: Vec<_> = table::rows().into_iter().map(row).collect();
    let documented: Vec<_> = rows_under("# Variables\n").collect();
    assert!(documented == expected, "docs/configuration.md should list:\n{}", expected.join("\n"));
}

#[test]
fn the_documentation_names_every_variable_known_to_have_no_effect() {
    for name in unused::KNOWN.iter().flat_map(|(_, names)| *names) {
        assert!(PAGE.contains(&format!("`{name}`")), "docs/configuration.md should name {name}");
    }
}

#[test]
fn every_variable_in_the_table_changes_the_outcome() {
    for name in table::NAMES.iter().chain(network::HONOURED) {
        let changes = |value| read(&[(name, value)]) != read(&[]);
        assert!(changes("1") || changes("0"), "nothing reads {name}");
    }
}
