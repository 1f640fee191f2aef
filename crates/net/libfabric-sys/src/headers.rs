//! Checks the declarations against libfabric's headers, with the C compiler as the judge.

use std::io::Write;
use std::process::{Command, Stdio};

pub(crate) struct Field {
    pub(crate) of: &'static str,
    pub(crate) name: &'static str,
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

/// What 1.17 lacks is checked only against the headers of 2.7 or later, which `CPATH` can name.
const NEWER: &[&str] = &[
    "fi_cq_attr.xpu_ctx",
    "fi_cq_err_entry.src_addr",
    "fi_mr_attr.base_mr",
    "fi_mr_attr.hmem_data",
    "fi_mr_attr.page_size",
    "fi_mr_attr.sub_mr_cnt",
    "fi_mr_dmabuf.",
    "FI_MR_DMABUF",
    "FI_OPT_CUDA_API_PERMITTED",
    "FI_OPT_EFA_EMULATED_WRITE",
    "FI_OPT_EFA_WRITE_IN_ORDER",
    "FI_OPT_MAX_MSG_SIZE",
    "FI_OPT_SHARED_MEMORY_PERMITTED",
];

/// The structs that libfabric reads or fills whole, in the caller's memory.
const WHOLE: &[(&str, usize)] = &[
    ("fi_av_attr", size_of::<crate::fi_av_attr>()),
    ("fi_context2", size_of::<crate::fi_context2>()),
    ("fi_cq_attr", size_of::<crate::fi_cq_attr>()),
    ("fi_cq_data_entry", size_of::<crate::fi_cq_data_entry>()),
    ("fi_cq_err_entry", size_of::<crate::fi_cq_err_entry>()),
    ("fi_mr_attr", size_of::<crate::fi_mr_attr>()),
    ("fi_msg", size_of::<crate::fi_msg>()),
    ("fi_msg_rma", size_of::<crate::fi_msg_rma>()),
];

fn assertion(subject: &str, condition: &str) -> String {
    let newer = NEWER.iter().any(|name| subject.starts_with(name));
    let since = if newer { 207 } else { 100 };
    format!(
        "#if FI_MAJOR_VERSION * 100 + FI_MINOR_VERSION >= {since}\n_Static_assert({condition}, \"{subject}\");\n#endif\n"
    )
}

fn compile(assertions: &str) -> Result<(), String> {
    let includes = ["fabric", "fi_cm", "fi_endpoint", "fi_ext", "fi_rma"]
        .map(|header| format!("#include <rdma/{header}.h>\n"))
        .concat();
    let mut cc = Command::new("cc")
        .args(["-fsyntax-only", "-w", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("a C compiler");
    write!(cc.stdin.take().unwrap(), "{includes}{assertions}").unwrap();
    let output = cc.wait_with_output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr).into_owned();
    output.status.success().then_some(()).ok_or(complaints)
}

#[test]
fn declarations_match_the_headers() {
    let mut source = String::new();
    for field in crate::types::FIELDS.iter().chain(crate::ops::FIELDS) {
        let Field {
            of, offset, size, ..
        } = field;
        let name = field.name.trim_start_matches("r#");
        let condition = format!(
            "offsetof(struct {of}, {name}) == {offset} && sizeof(((struct {of}*)0)->{name}) == {size}"
        );
        source += &assertion(&format!("{of}.{name}"), &condition);
    }
    for (name, size) in WHOLE {
        source += &assertion(name, &format!("sizeof(struct {name}) <= {size}"));
    }
    for (name, value) in crate::consts::VALUES {
        source += &assertion(name, &format!("{name} == (__typeof__({name})){value}ULL"));
    }
    if let Err(complaints) = compile(&source) {
        panic!("{complaints}");
    }
}

#[test]
fn a_wrong_declaration_is_caught() {
    let complaints = compile(&assertion("wrong on purpose", "FI_MSG == 1")).unwrap_err();
    assert!(complaints.contains("wrong on purpose"), "{complaints}");
}
