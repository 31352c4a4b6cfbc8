"""The scanner that tells lean headers what each of torch's headers declares."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.compile.launcher.lean.declarations import FUNCTION, TYPE, scan

QUICK = settings(derandomize=True, max_examples=150, deadline=None, database=None)
NAMES = st.from_regex(r"x[a-z0-9_]{0,6}", fullmatch=True)
FORMS = {
    "inline int NAME(int a = (1), char b = '}') { if (a) { return 1; } return \"{\"[0]; }": FUNCTION,
    "template <class T, int N = 3> std::vector<T> NAME(const T& value);": FUNCTION,
    "struct NAME final : Base<int> { void member() {} };": TYPE,
    "enum class NAME : int { one };": TYPE,
}


@QUICK
@given(st.lists(st.tuples(st.lists(NAMES, max_size=2), NAMES, st.sampled_from(list(FORMS)))))
def test_each_declaration_is_found_in_its_namespace(declared):
    code = ""
    for namespace, name, form in declared:
        opening = "".join(f"namespace {part} {{ " for part in namespace)
        code += f"{opening}{form.replace('NAME', name)}{'}' * len(namespace)}\n"
    found = {(each.namespace, each.name, each.kind) for each in scan(code)}
    assert {(tuple(namespace), name, FORMS[form]) for namespace, name, form in declared} <= found


@QUICK
@given(st.text("<>:=,*& aT", max_size=40))
def test_a_head_that_makes_no_sense_hides_no_later_declaration(nonsense):
    found = {(each.name, each.kind) for each in scan(f"{nonsense}; struct after {{}};")}
    assert ("after", TYPE) in found


@QUICK
@given(st.text("{}();<>:=, aT\"'", max_size=40))
def test_any_text_gives_only_names_that_it_holds(code):
    assert all(declaration.name in code for declaration in scan(code))
