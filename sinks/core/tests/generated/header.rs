//! Generates the C header. An event's struct is its word encoding, spelled as C types.

use std::fmt::{Result, Write};

use fabtrace_sink::{FieldType, Kind, abi};

/// Names in the event table that C or C++ reserves. They get a trailing underscore.
const KEYWORDS: &[&str] = &["register"];

pub(crate) fn generate() -> String {
    let (mut types, mut members) = (String::new(), String::new());
    write_types(&mut types).unwrap();
    for kind in Kind::ALL {
        let name = kind.info().name;
        let member = identifier(name);
        writeln!(members, "        struct fabtrace_{name} {member};").unwrap();
    }
    include_str!("header.h.in")
        .replace("@VERSION@", &abi::VERSION.to_string())
        .replace("@FIELD_WORDS@", &abi::FIELD_WORDS.to_string())
        .replace("@TYPES@", &types)
        .replace("@MEMBERS@", &members)
}

fn write_types(out: &mut String) -> Result {
    writeln!(out, "enum fabtrace_kind {{")?;
    for &kind in Kind::ALL {
        let name = kind.info().name.to_uppercase();
        writeln!(out, "    FABTRACE_{name} = {},", kind as u32)?;
    }
    writeln!(out, "}};")?;
    for choice in fabtrace_sink::event::CHOICES {
        let name = snake_case(choice.name);
        writeln!(out, "\n/* {} */\nenum fabtrace_{name} {{", choice.doc)?;
        for (number, (value, doc)) in choice.values.iter().zip(choice.docs).enumerate() {
            let constant = format!("{name}_{}", snake_case(value)).to_uppercase();
            writeln!(out, "    FABTRACE_{constant} = {number}, /* {doc} */")?;
        }
        writeln!(out, "}};")?;
    }
    for info in Kind::ALL.iter().map(|kind| kind.info()) {
        writeln!(
            out,
            "\n/* {} */\nstruct fabtrace_{} {{",
            info.doc, info.name
        )?;
        for field in info.fields {
            let (name, doc) = (identifier(field.name), field.doc);
            match field.ty {
                FieldType::Unsigned => writeln!(out, "    uint64_t {name}; /* {doc} */"),
                FieldType::Signed => writeln!(out, "    int64_t {name}; /* {doc} */"),
                FieldType::Flag => writeln!(out, "    uint64_t {name}; /* 0 or 1. {doc} */"),
                FieldType::Text(size) => writeln!(out, "    char {name}[{size}]; /* {doc} */"),
                FieldType::Choice(_) => {
                    let choice = snake_case(crate::choice_of(field).name);
                    writeln!(
                        out,
                        "    uint64_t {name}; /* enum fabtrace_{choice}. {doc} */"
                    )
                }
            }?;
        }
        writeln!(out, "}};")?;
    }
    Ok(())
}

fn identifier(name: &str) -> String {
    let suffix = if KEYWORDS.contains(&name) { "_" } else { "" };
    format!("{name}{suffix}")
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}
