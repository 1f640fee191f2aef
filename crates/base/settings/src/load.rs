//! Reads the table's settings from the environment.

use std::collections::BTreeMap;

use crate::parse::tidy;
use crate::table::{DECLARATIONS, Declaration, Scope, Settings};

const OURS: &str = "FABTRACE_";
const THEIRS: &str = "OFI_NCCL_";

/// A variable whose value is not allowed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{variable}={value:?} is not valid: it must be {allowed}")]
pub struct Invalid {
    variable: String,
    value: String,
    allowed: String,
}

/// Where a value came from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    /// No variable gave a usable value.
    Default,
    /// The variable of this name.
    Variable(String),
}

/// A setting as it is in force.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Effective {
    /// The `FABTRACE_` name.
    pub name: String,
    /// The value, as the user or the table spelled it.
    pub value: String,
    /// Where it came from.
    pub origin: Origin,
}

/// The outcome of reading an environment.
#[derive(Debug, Clone)]
pub struct Loaded {
    /// The values, with the default in place of each wrong one.
    pub settings: Settings,
    /// The same as text, in table order.
    pub effective: Vec<Effective>,
    /// Wrong transport settings. Any of them must fail `init`.
    pub errors: Vec<Invalid>,
    /// Wrong sink settings, unknown variables and ignored ones: a line each.
    pub warnings: Vec<String>,
}

impl Loaded {
    /// Reads this process's environment.
    pub fn from_env() -> Self {
        Self::from_vars(std::env::vars_os().map(|(name, value)| {
            (
                name.to_string_lossy().into_owned(),
                value.to_string_lossy().into_owned(),
            )
        }))
    }

    /// Reads the given variables. An empty one counts as unset.
    pub fn from_vars<K: AsRef<str>, V: AsRef<str>>(vars: impl IntoIterator<Item = (K, V)>) -> Self {
        let mut vars: BTreeMap<String, String> = vars
            .into_iter()
            .map(|(name, value)| (name.as_ref().to_owned(), tidy(value.as_ref()).to_owned()))
            .filter(|(_, value)| !value.is_empty())
            .collect();
        let mut loaded = Self {
            settings: Settings::default(),
            effective: Vec::new(),
            errors: Vec::new(),
            warnings: Vec::new(),
        };
        for declaration in DECLARATIONS {
            let ours = vars.remove_entry(&format!("{OURS}{}", declaration.suffix));
            let theirs = (declaration.aliased)
                .then(|| vars.remove_entry(&format!("{THEIRS}{}", declaration.suffix)));
            loaded.apply(declaration, ours.or(theirs.flatten()));
        }
        loaded
            .warnings
            .extend(vars.keys().filter_map(|name| unused(name)));
        loaded
    }

    fn apply(&mut self, declaration: &Declaration, given: Option<(String, String)>) {
        let mut effective = Effective {
            name: format!("{OURS}{}", declaration.suffix),
            value: declaration.default.to_owned(),
            origin: Origin::Default,
        };
        if let Some((variable, value)) = given {
            match (declaration.apply)(&mut self.settings, &value) {
                Ok(()) => (effective.value, effective.origin) = (value, Origin::Variable(variable)),
                Err(allowed) => {
                    let invalid = Invalid {
                        variable,
                        value,
                        allowed,
                    };
                    match declaration.scope {
                        Scope::Transport => self.errors.push(invalid),
                        Scope::Sink => {
                            self.warnings
                                .push(format!("{invalid}; using {}", declaration.default));
                        }
                    }
                }
            }
        }
        self.effective.push(effective);
    }
}

/// The warning for a variable that no setting read, if it was meant for a network plugin.
fn unused(name: &str) -> Option<String> {
    if name.starts_with(THEIRS) {
        return Some(format!("{name} has no meaning in fabtrace and is ignored"));
    }
    let upper = name.to_ascii_uppercase();
    let suffix = upper.strip_prefix(OURS)?;
    let hint = did_you_mean(
        suffix,
        DECLARATIONS.iter().map(|declaration| declaration.suffix),
    )
    .map_or_else(
        || "`fabtrace info` lists them".to_owned(),
        |near| format!("did you mean {OURS}{near}?"),
    );
    Some(format!("{name} is not a setting and is ignored; {hint}"))
}

/// The candidate that `given` is most likely a misspelling of, if any is near.
pub fn did_you_mean<'a>(
    given: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let scored = candidates
        .into_iter()
        .map(|name| (strsim::jaro_winkler(given, name), name));
    let (score, name) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score > 0.75).then_some(name)
}
