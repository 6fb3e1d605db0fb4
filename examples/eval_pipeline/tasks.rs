//! The tasks, and two scripted models that try them.

use examples::shell::scripted_call;
use pvisor_gateway::{Message, Role, Scripted};

/// A shell script with a bug.
pub(crate) struct Task {
    pub(crate) name: &'static str,
    pub(crate) buggy: &'static str,
    /// Its arguments, and what it should then print.
    case: (&'static str, &'static str),
    fixed: &'static str,
    /// In how many tries of three each scripted model finds the fix.
    skill: [usize; 2],
}

#[rustfmt::skip]
pub(crate) const TASKS: [Task; 8] = [
    Task { name: "mean", buggy: "echo $((($1 + $2) / 3))", case: ("2 4", "3"), fixed: "echo $((($1 + $2) / 2))", skill: [3, 3] },
    Task { name: "count", buggy: "echo $(($# + 1))", case: ("a b c", "3"), fixed: "echo $#", skill: [3, 3] },
    Task { name: "upper", buggy: "echo $1 | tr a-m A-M", case: ("tax", "TAX"), fixed: "echo $1 | tr a-z A-Z", skill: [0, 3] },
    Task { name: "stem", buggy: "echo ${1%%.*}", case: ("a.b.c", "a.b"), fixed: "echo ${1%.*}", skill: [0, 3] },
    Task { name: "largest", buggy: "echo $(($1 < $2 ? $1 : $2))", case: ("9 10", "10"), fixed: "echo $(($1 > $2 ? $1 : $2))", skill: [1, 3] },
    Task { name: "length", buggy: "echo $1 | wc -c", case: ("four", "4"), fixed: "echo ${#1}", skill: [1, 2] },
    Task { name: "octal", buggy: "echo $(($1 + 1))", case: ("010", "11"), fixed: "echo $((${1#0} + 1))", skill: [0, 0] },
    Task { name: "leaf", buggy: "echo ${1#*/}", case: ("a/b/c", "c"), fixed: "echo ${1##*/}", skill: [3, 0] },
];

impl Task {
    pub(crate) fn prompt(&self) -> String {
        format!("Fix the bug in {}.sh, so that `sh test.sh` passes.", self.name)
    }

    pub(crate) fn test(&self) -> String {
        let (name, (arguments, wanted)) = (self.name, self.case);
        let complaint = format!("echo \"FAILED: expected '{wanted}', got '$got'\"; exit 1");
        format!("got=$(sh {name}.sh {arguments})\n[ \"$got\" = '{wanted}' ] || {{ {complaint}; }}\necho passed\n")
    }

    /// What the first or the second model does at its `number`th try.
    pub(crate) fn script(&self, model: usize, number: usize) -> Scripted {
        let (file, solves) = (format!("{}.sh", self.name), number % 3 < self.skill[model]);
        let mut commands = vec![format!("cat {file} test.sh")];
        commands.extend((model == 0).then(|| format!("cat docs/{}.md", self.name)));
        commands.push(format!("echo '{}' > {file}", if solves { self.fixed } else { "echo $1" }));
        commands.push("sh test.sh".into());
        let calls = commands.iter().zip(1..).map(|(command, number)| scripted_call(number, command));
        let answer = if solves { "The bug is fixed, and the test passes." } else { "I could not make the test pass." };
        Scripted::new(calls.chain([Message::text(Role::Assistant, answer)]))
    }
}
