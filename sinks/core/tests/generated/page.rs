//! Generates the reference page.

use std::fmt::{Result, Write};

use fabtrace_sink::{FieldType, Kind};

pub(crate) fn generate() -> String {
    let mut page = include_str!("page.md.in").to_owned();
    write_events(&mut page).unwrap();
    write_choices(&mut page).unwrap();
    page
}

fn write_events(out: &mut String) -> Result {
    writeln!(out, "| Number | Event | Meaning |\n|---|---|---|")?;
    for &kind in Kind::ALL {
        let (number, name, doc) = (kind as u32, kind.info().name, kind.info().doc);
        writeln!(out, "| {number} | [`{name}`](#{name}) | {doc} |")?;
    }
    writeln!(out, "\n## Fields")?;
    for info in Kind::ALL.iter().map(|kind| kind.info()) {
        writeln!(out, "\n### `{}`\n", info.name)?;
        writeln!(out, "| Field | Type | Meaning |\n|---|---|---|")?;
        for field in info.fields {
            let ty = match field.ty {
                FieldType::Unsigned => "unsigned".to_owned(),
                FieldType::Signed => "signed".to_owned(),
                FieldType::Flag => "flag".to_owned(),
                FieldType::Text(size) => format!("text, up to {} bytes", size - 1),
                FieldType::Choice(_) => {
                    let name = crate::choice_of(field).name;
                    format!("[{name}](#{})", name.to_lowercase())
                }
            };
            writeln!(out, "| `{}` | {ty} | {} |", field.name, field.doc)?;
        }
    }
    Ok(())
}

fn write_choices(out: &mut String) -> Result {
    writeln!(out, "\n## Named values")?;
    for choice in fabtrace_sink::event::CHOICES {
        writeln!(out, "\n### {}\n\n{}\n", choice.name, choice.doc)?;
        writeln!(out, "| Number | Name | Meaning |\n|---|---|---|")?;
        for (number, (value, doc)) in choice.values.iter().zip(choice.docs).enumerate() {
            writeln!(out, "| {number} | `{value}` | {doc} |")?;
        }
    }
    Ok(())
}
