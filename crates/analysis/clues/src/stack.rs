//! Python stacks. They hold names and line numbers, and never a value.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One call.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The path of its source file.
    pub file: String,
    /// The function.
    pub function: String,
    /// The line that it has reached.
    pub line: u32,
}

/// The calls of one thread, innermost first.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stack(pub Vec<Frame>);

/// A stack that was seen some times.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    /// How often.
    pub count: u32,
    /// The stack.
    pub stack: Stack,
}

/// Why a process has no stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unread {
    /// The kernel does not let us read its memory.
    Forbidden,
    /// It runs no Python.
    NotPython,
    /// Its pid means another process here, or none.
    OtherNamespace,
    /// Its Python is of a kind that is not known.
    #[serde(other)]
    Unknown,
}

/// Whose code a frame is in, from the least telling to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    /// Python or PyTorch.
    Platform,
    /// Another installed package, which may be the user's own.
    Package,
    User,
}

impl Frame {
    /// Its file's path among the installed packages or in Python's library, if it lies there.
    fn installed(&self) -> Option<(Owner, &str)> {
        let after = |folder| Some(self.file.rsplit_once(folder)?.1);
        match after("/site-packages/").or_else(|| after("/dist-packages/")) {
            Some(path) if path.starts_with("torch/") => Some((Owner::Platform, path)),
            Some(path) => Some((Owner::Package, path)),
            None if self.file.starts_with('<') && !self.is_typed() => {
                Some((Owner::Platform, &self.file))
            }
            None => {
                let path = after("/lib/python3").or_else(|| after("/lib64/python3"))?;
                Some((Owner::Platform, path.split_once('/')?.1))
            }
        }
    }

    /// Whether it is in a program that was given on the command line or piped in.
    fn is_typed(&self) -> bool {
        matches!(self.file.as_str(), "<string>" | "<stdin>")
    }

    fn owner(&self) -> Owner {
        self.installed().map_or(Owner::User, |(owner, _)| owner)
    }

    /// Whether it is in this folder or file of an installed package, such as `torch/distributed/`.
    pub fn is_in(&self, path: &str) -> bool {
        self.installed()
            .is_some_and(|(_, own)| own.starts_with(path))
    }
}

/// `train.py:153 in reduce_metrics`. An installed file keeps its package's folders.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.file.rsplit('/').next().unwrap_or_default();
        let file = self.installed().map_or(name, |(_, path)| path);
        write!(f, "{file}:{} in {}", self.line, self.function)
    }
}

impl Stack {
    /// The frames of the user's code, innermost first. A program that is installed as a package has
    /// only the launcher's script outside the packages, so then those count too.
    pub fn user_frames(&self) -> impl Iterator<Item = &Frame> {
        let is_own = |frame: &Frame| frame.owner() == Owner::User && frame.file.ends_with(".py");
        let least = match self.0.iter().any(is_own) {
            true => Owner::User,
            false => Owner::Package,
        };
        self.0.iter().filter(move |frame| frame.owner() >= least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user_frames(files: &[&str]) -> Vec<String> {
        let frame = |file: &&str| Frame {
            file: file.to_string(),
            function: "f".into(),
            line: 7,
        };
        let stack = Stack(files.iter().map(frame).collect());
        stack.user_frames().map(Frame::to_string).collect()
    }

    #[test]
    fn user_code_is_what_is_not_installed_unless_all_is() {
        let libraries = [
            "/usr/lib/python3.12/queue.py",
            "/v/lib/python3.12/site-packages/torch/nn/modules/module.py",
            "/usr/lib/python3/dist-packages/trainer/loop.py",
            "<frozen runpy>",
        ];
        let script = [&libraries[..], &["/home/a/torch/train.py"]].concat();
        assert_eq!(user_frames(&script), ["train.py:7 in f"]);
        let installed = [&libraries[..], &["/v/bin/train"]].concat();
        assert_eq!(
            user_frames(&installed),
            ["trainer/loop.py:7 in f", "train:7 in f"]
        );
    }
}
