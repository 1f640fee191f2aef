//! The README, the pages under `docs/` and the command's help agree with the tree.

use std::fs;
use std::path::{Path, PathBuf};

use support::{Child, Sandbox, repository};

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(repository().join(folder)).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// The files in a folder and in all of its subfolders.
fn files_under(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in entries(folder) {
        if path.is_dir() {
            files.extend(files_under(path));
        } else {
            files.push(path);
        }
    }
    files
}

fn pages() -> impl Iterator<Item = PathBuf> {
    let files = entries("").into_iter().chain(files_under("docs"));
    files.filter(|path| path.extension().is_some_and(|ending| ending == "md"))
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    let text = fs::read_to_string(page).unwrap();
    text.split("```").step_by(2).collect()
}

/// The anchor that GitHub gives a line, if it is a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim();
    let kept = title.replace(|c: char| !c.is_alphanumeric() && !"-_ ".contains(c), "");
    Some(kept.to_lowercase().replace(' ', "-"))
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let target = match file {
        "" => page.to_owned(),
        _ => page.with_file_name(file),
    };
    let has_heading = || (prose(&target).lines().filter_map(anchor)).any(|found| found == heading);
    target.exists() && (heading.is_empty() || has_heading())
}

#[test]
fn relative_links_resolve() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages() {
        let text = prose(&page);
        let links = (text.split("](").skip(1)).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            checked += 1;
            if !resolves(&page, link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(checked > 50 && broken.is_empty(), "{checked}: {broken:#?}");
}

#[test]
fn the_architecture_page_names_every_crate() {
    let page = prose(&repository().join("docs/reference/architecture.md"));
    let crates = entries("crates").into_iter().flat_map(entries);
    for path in crates.chain(entries("sinks")) {
        let name = path.file_name().unwrap().to_str().unwrap();
        let spellings = [format!("`{name}`"), format!("/{name}`")];
        assert!(spellings.iter().any(|it| page.contains(it)), "{name}");
    }
}

#[test]
fn every_subcommand_has_a_summary_and_an_example() {
    let sandbox = Sandbox::new();
    let stdout = |arguments: &[&str]| {
        Child::run(&mut sandbox.fabtrace(arguments))
            .success()
            .stdout
    };
    let overview = stdout(&["--help"]);
    let (_, listed) = overview.split_once("Commands:\n").unwrap();
    let (listed, _) = listed.split_once("\n  help ").unwrap();
    for line in listed.lines() {
        let (name, summary) = line.trim_start().split_once(' ').unwrap();
        assert!(!summary.trim().is_empty(), "{name}");
        let help = stdout(&[name, "--help"]);
        let (_, examples) = help.split_once("\nExample").expect(name);
        assert!(examples.contains(&format!("fabtrace {name}")), "{help}");
    }
}
