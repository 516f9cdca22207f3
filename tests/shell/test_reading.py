"""Scripts and lists of flags, read without running them. Real bash is the oracle."""

import os
import random
import shutil
import subprocess
import sys

import pytest

from configurator.errors import InputError
from configurator.review.source import looks_like_launched, read_launched
from configurator.shell.launch_line import NoLaunchFound, Unresolved

START = "torchrun --nnodes 2 --nproc-per-node 4 pretrain_gpt.py --num-layers 2"


@pytest.fixture
def read(tmp_path):
    """RUN stands for the start of a launch."""

    def run(text, *arguments, **given):
        (tmp_path / "job.sh").write_text(text.replace("RUN", START), encoding="utf-8")
        positions = {str(n): value for n, value in enumerate(arguments, 1)}
        return read_launched(tmp_path / "job.sh", {**positions, **given})

    return run


@pytest.fixture
def bash(tmp_path):
    """The words that a script gives to torchrun."""
    tools, record = tmp_path / "tools", tmp_path / "record"
    tools.mkdir()
    (tools / "torchrun").write_text('#!/bin/sh\nprintf "%s\\0" "$@" > "$RECORD"\n')
    (tools / "torchrun").chmod(0o755)

    def run(*arguments, script=tmp_path / "job.sh", **env):
        env.update(PATH=f"{tools}:{os.environ['PATH']}", RECORD=str(record), LC_ALL="C.UTF-8")
        record.unlink(missing_ok=True)
        command = ["bash", script, *arguments]
        subprocess.run(command, env=env, cwd=tools, capture_output=True, stdin=subprocess.DEVNULL)
        return record.read_bytes().decode().split("\0")[:-1]

    return run


def after_start(words):
    return list(words[words.index("--num-layers") + 2 :])


def quick(**scripts):
    return [pytest.param(text, id=name) for name, text in scripts.items()]


AS_BASH = quick(
    quoting=r"""a='x  y' b="it's \"$a\" \$a \q"
        RUN $a "$a" $b "$b" '' "" $'t\tn\n\x41\xc3\xa9' a\ b "$a"b$a/c.$a-f $ "$" é#x $"q" """,
    continuation='A="--a 1 \\\n  --b 2"\\\n" --c"\nRUN \\\n $A \\\n `# why` \\\n --d `# so` a\\\nb',
    defaults="""E=; S=s; : "${N:=7}" ${S:?}
        RUN ${U:-a b} "${U:-a b}" ${U:-"a b"} ${E-x} "${E:-${S}z}" ${S:+--on "$S"} ${U:+no} $N""",
    patterns=r"""p=/a/b.c/d.tar.gz; n=Llama-7B; r=p
        RUN ${p##*/} ${p#*/} ${p%.*} ${p%%.*} ${p//[.\/]/_} ${p/a/"x y"} ${p/#\/a/z} ${p/%gz/x} \
          ${n,,} ${n^^} ${#n} ${n:2:3} ${n: -2} ${n:1:-1} ${n//[!0-9]/} ${n%"*"} ${!r}""",
    arrays="""A=(--a 1  # it's (first)
          "--b 2" '' k=v done); A+=(c); A[9]=far; E=(); unset 'A[1]'
        declare -A M=([7b]="32 4096" [k]=1); M[k]+=2; s=7b
        RUN "${A[@]}" ${A[@]} "${A[*]}" "x${A[@]}y" "${E[@]}" ${#A[@]} ${!A[@]} $A ${M[$s]} \
          ${M[k]} "${A[@]/a/z}" ${E[@]+"${E[@]}"}""",
    slices='A=(a b c d); RUN "${A[@]:1:2}" ${A[-1]} ${A[1+1]} {1..3} x{a,b}y {08..10} "{a,b}"',
    arithmetic="""a=7 b=a+1 z=08; ((c = a * 2, a++)); let d=c/3 "e = -7 / 2"; declare -i i=2*3; i+=1
        RUN $((b*2)) $(($b*2)) $a $c $d $e $i $((10#$z)) $((2**63)) $[1+2] $((a>1?5:6)) \
          $((0 && (a=0))) $a $((-7%3)) $((0x10|010)) $((5--3)) $((-2**2)) $(( "$c" + 1 ))""",
    tools=r"""n=6; here=$(cd "$(dirname "$0")" && pwd)
        RUN $(expr $n \* 2 + 1) `expr 7 / 2` $(echo a "b  c") $(seq 2 2 $n) "$here" \
          $(basename /a/b.sh .sh) $(printf '%03d-%s,' 1 a 2 b) $(echo Ab | tr A-Z a-z)""",
    conditions="""s=7B n=8 o=
        if [ "$s" = 13B ]; then a=1; elif [[ $s == *B && ! ( $n -lt 4 || -n $o ) ]]; then a=2
        else a=3; fi
        [ $n -ge 8 -a -z "$o" ] && b=1 || b=2; test $o = x && c=1 || c=2; ((n % 2)) || d=even
        [[ $s =~ ^([0-9]+)B$ ]] && e=${BASH_REMATCH[1]}; [[ $s == "*B" ]]; f=$?
        RUN $a $b $c $d $e $f""",
    case="""case 7B in 1B|3B) a=1;; [5-9]"B") a=2;& x) b=3;; *) a=4;; esac
        c=$(case q in (p) echo 1;; q) echo 2;; esac); case ab in a*) d=1;;& *b) d+=2;& esac
        RUN $a $b $c $d""",
    loops="""A=() B=; for x in a "b c" d e; do [ "$x" = d ] && continue; A+=("$x"); done
        for ((i = 0; i < (2+3); i++)); do ((i == 3)) && break; B+=" $i"; done
        n=1; while [ $n -lt 20 ]; do n=$((n * 3)); done; until ((n < 9)); do ((n /= 2)); done
        RUN "${A[@]}" $B $n""",
    functions="""x=outer; twice() { local x=$1; echo $((x * 2)); return; echo no; }
        function go { local y; shift; RUN "$@" $# $x $(twice 4) "$y" $z; }; z=1 go a "b c" d""",
    two_assignments="a=1 b=2\ntrue\nA=(x) B=(y)\nRUN $a $b $A $B",
    here_documents="""n=3
A=$(cat <<END
--a $n "it's" \\
--b \\$n
END
)
read -r -d '' B <<-'END'
\t--c $n
\tEND
IFS=, read -ra C <<< "1,,2"; read d e <<< "x y z"
RUN $A $B "${C[@]}" $d "$e" """,
    eval="""CMD="RUN --a 'x y' \\$late"; late=1; eval "$CMD > /dev/null" """,
    string="""CMD="RUN --a 'x y'"; echo $CMD; nohup $CMD 2>&1 | tee /dev/null""",
    child="""export A="--a 1"; B=2 bash -c 'RUN $A $B "$1"' name "x y" """,
    prefixes="time env A=1 RUN >/dev/null --after 2>&1 x",
    options="""set -eu -o pipefail; set -- --tp 4 --fast rest; F=no
        while [[ $# -gt 0 ]]; do case $1 in --tp) T=$2; shift 2;; --fast) F=yes; shift;;
        *) break;; esac; done; exec RUN $T $F "$@" """,
    written="cat > inner.sh <<END\nRUN $((1 + 1)) \\$1\nEND\nbash inner.sh z",
)


@pytest.mark.parametrize("script", AS_BASH)
def test_the_words_are_those_that_bash_passes(script, read, bash):
    launched = read(script)
    assert after_start(launched.words) == after_start(bash()) != []
    assert launched.entry_point == "pretrain_gpt.py"
    assert (launched.nodes, launched.gpus_per_node, launched.notes) == (2, 4, ())


def generated_script(seed):
    rng = random.Random(seed)

    def pick(*makers):
        return rng.choice(makers)()

    def number(depth=2):
        if not depth or rng.random() < 0.2:
            return rng.choice(["m", "n", "$n", "${m}", "0", "3", "17", "4096"])
        left, right = number(depth - 1), number(depth - 1)
        sign = rng.choice(["+", "-", "*", "<", "==", "&&", "||", "&", "^", ">="])
        forms = [f"{left} {sign} {right}", f"({left} {sign} {right})", f"{left} / 3", f"{left} % 5"]
        return rng.choice([*forms, f"!{left}", f"({left} ? {right} : 2)"])

    def expansion(depth):
        name, pattern = rng.choice("abc"), rng.choice(["*", "?", "x*", "*y", "[a-x]", " ", "-"])
        return pick(
            lambda: rng.choice([f"${{{name}}}", f"${{#{name}}}", f"${{{name}:1:2}}", "${#L[@]}"]),
            lambda: f"${{{name}{rng.choice(['#', '##', '%', '%%'])}{pattern}}}",
            lambda: f"${{{name}{rng.choice(['/', '//'])}{pattern}/Z}}",
            lambda: f"${{{name}{rng.choice([':-', ':+'])}{expansion(0) if depth else 'p q'}}}",
            lambda: f"$(({number()}))",
            lambda: f"$(echo w {word(0)})" if depth else "${a}",
        )

    def word(depth=1):
        return "".join(
            pick(
                lambda: rng.choice(["x", "--y", "1.5", "'s  t'", '""', "\\ ", "k=v", "é"]),
                lambda: expansion(depth),
                lambda: f'"{expansion(depth)} y"',
            )
            for _ in range(rng.randint(1, 3))
        )

    def test():
        return pick(
            lambda: f"[[ {word()} == {rng.choice(['*x*', '?*', 'x'])} ]]",
            lambda: f'[ -z "${rng.choice("abc")}" ]',
            lambda: f"(({number()}))",
            lambda: f"[ $n -gt {rng.randint(0, 9)} ]",
        )

    def statement(depth=2):
        simple = [
            lambda: f"{rng.choice('abc')}{rng.choice(['=', '+='])}{word()}",
            lambda: f"export {rng.choice('abc')}={rng.choice(['', word()])}",
            lambda: f"{rng.choice('mn')}=$((({number()}) % 99)) c={word()}",
            lambda: f"L+=({word()} # note\n {word()})",
        ]
        nested = [
            lambda: f"if {test()}; then {statement(depth - 1)}\nelse {statement(depth - 1)}; fi",
            lambda: f"{test()} {rng.choice(['&&', '||'])} {statement(depth - 1)}",
            lambda: f"for b in {word(0)} z; do\n{statement(0)}\ndone",
            lambda: f"case {word()} in *x*) {statement(depth - 1)};; *) {statement(0)};; esac",
            lambda: f"( {statement(depth - 1)} )",
            lambda: f"f{depth}() {{ local a=$1; {statement(depth - 1)}; }}; f{depth} {word()} z",
        ]
        return pick(*simple, *(nested if depth else ()))

    lines = ["set -f; a=xy b='x y' c= m=2 n=5 L=()", *(statement() for _ in range(8))]
    return "\n".join(
        [*lines, f'RUN "$a" $b "$c" $m $n "${{L[@]}}" ${{L[*]}} {word()} \\\n {word()}']
    )


@pytest.mark.slow
def test_generated_scripts_read_as_bash_runs_them(read, bash):
    for seed in range(150):
        script = generated_script(seed)
        assert after_start(read(script).words) == after_start(bash()), script


@pytest.mark.parametrize(
    ("sum_", "printed"),
    [("7/2", "3"), ("scale=3; 1/8*3", ".375"), ("1.50*3-10", "-5.50"), ("(2+1)^4", "81")],
)
def test_bc_keeps_its_decimal_places(sum_, printed, read):
    assert read(f'RUN $(echo "{sum_}" | bc)').words[-1] == printed


def test_given_values_are_environment_arguments_and_overrides(read, bash, monkeypatch):
    script = 'TP=${TP:-1}; X="$X --more"; PP=2; RUN $TP $X $1 "${@:2}" $PP'
    assert after_start(read(script, "a", "b c", TP="4", X="--x").words) == after_start(
        bash("a", "b c", TP="4", X="--x")
    )
    assert read(script, PP="8").words[-1] == "8"
    monkeypatch.setenv("TP", "4")
    assert after_start(read(script).words) == ["1", "--more", Unresolved("$1", ("1",)), "2"]


@pytest.mark.parametrize(
    ("script", "names", "given", "settled"),
    [
        ("RUN x${TP}y", ("TP",), {"TP": "2"}, "x2y"),
        ("shift; A=$2; RUN $A/b", ("3",), {"3": "a"}, "a/b"),
        ("N=$(nvidia-smi -L | wc -l); RUN $((N * M))", ("N", "M"), {"N": "2", "M": "3"}, "6"),
        ("DATA=<your data>\nRUN $DATA", ("DATA",), {"DATA": "d"}, "d"),
        ("case $S in a) H=1;; b) H=2;; *) exit 1;; esac; RUN $H", ("S",), {"S": "b"}, "2"),
        ("H=1; [ -f /x ] && H=2; RUN $H", ("H",), {"H": "2"}, "2"),
        ("f() { H=1; [ $S = a ] && return; H=2; }; f; RUN $H", ("S",), {"S": "a"}, "1"),
        ("for H in 1 2; do [ $S = a ] && break; done; RUN $H", ("S",), {"S": "a"}, "1"),
        ('[ -z "$1" ] && { echo usage; exit 1; }; RUN $1', ("1",), {"1": "a"}, "a"),
        ("if [ $# -lt 1 ]; then exit 1; else RUN $1; fi", ("1",), {"1": "a"}, "a"),
        ('eval "RUN ${TP:?}"', ("TP",), {"TP": "2"}, "2"),
        ("RUN $(expr $TP + 1)", ("TP",), {"TP": "2"}, "3"),
    ],
)
def test_what_is_unknown_names_what_would_settle_it(script, names, given, settled, read):
    assert read(script).words[-1].names == names
    assert read(script, **given).words[-1] == settled


@pytest.mark.parametrize(
    "form", ['A="--a 1"|A="$A --fp8"|A+=" --z"', "A=(--a 1)|A+=(--fp8)|A+=(--z)"]
)
def test_an_undecided_branch_leaves_the_other_flags_known(form, read):
    first, maybe, last = form.split("|")
    launched = read(f"{first}\nif [ $FP8 = 1 ]; then {maybe}; fi\n{last}\nRUN ${{A[@]}}")
    assert after_start(launched.words) == ["--a", "1", Unresolved("${A}", ("FP8",)), "--z"]
    assert launched.notes == ("The condition at line 2 cannot be decided without FP8.",)


def test_what_was_assumed_is_told(read):
    several = read("for tp in 1 2 4; do RUN $tp; done")
    assert several.words[-1] == "1" and "3 different launches" in several.notes[0]
    assert read("for tp in 1 2 4; do RUN $tp; done", tp="2").notes == ()
    assert read("while true; do RUN; sleep 1; done").notes == ()
    refused = read("S=c\nif [ $S = a ]; then H=1; elif [ $S = b ]; then H=2; else exit; fi; RUN $H")
    assert refused.words[-1].names == ("H",) and "exits at line 2" in refused.notes[0]
    assert read('[ -n "$SLURM_JOB_ID" ] || { sbatch "$0"; exit; }; RUN 1').words[-1] == "1"
    broken = read("RUN \\\n  # --old \\\n  --lost 1")
    assert "--lost" not in broken.words and "--lost at line 3" in broken.notes[0]


@pytest.mark.parametrize(
    ("start", "size"),
    [
        ("python -m torch.distributed.launch --nproc_per_node=8 --nnodes=4", (4, 8, None)),
        ("torchrun --standalone --nproc_per_node 2", (1, 2, None)),
        ("torchrun --nnodes $N --nproc_per_node 2", (Unresolved("$N", ("N",)), 2, None)),
        ("deepspeed --num_nodes 3 --num_gpus 8", (3, 8, None)),
        ("deepspeed --hostfile hosts", (None, None, None)),
        ("mpirun -np 16 -x A=1 python", (None, None, 16)),
        ("mpirun -np 16 --npernode 4 python", (None, 4, 16)),
        ("srun -N4 --ntasks-per-node=8 python -u", (4, 8, None)),
        ("#SBATCH -N 6 # six\n#SBATCH --gres=gpu:a100:4\nsrun python", (6, 4, None)),
        ("#SBATCH --nodes=6\ntorchrun --nnodes $SLURM_NNODES --nproc-per-node 2", (6, 2, None)),
        ("#SBATCH -N 2 --gpus-per-node=8\ntorchrun --nnodes $N --nproc-per-node gpu", (2, 8, None)),
    ],
)
def test_the_size_comes_from_the_launcher(start, size, read):
    launched = read(f"{start} train.py --lr 1 --num-layers 2")
    assert (launched.nodes, launched.gpus_per_node, launched.gpus) == size
    assert (launched.entry_point, launched.words[0]) == ("train.py", "--lr")


def test_a_command_is_followed_through_srun_with_its_environment(read):
    launched = read(
        "#!/bin/bash\n# My job\n#SBATCH -N 2\n\nexport A=1 LOST=$(date); B=2\n"
        'CMD="python ${DIR}/train.py --num-layers 2"\n'
        'C=3 srun --ntasks-per-node 8 --container-image x sh -c "cd /w && D=4 $CMD"'
    )
    assert launched.entry_point == Unresolved("${DIR}/train.py", ("DIR",))
    assert (launched.nodes, launched.gpus_per_node) == (2, 8)
    assert launched.env == {"A": "1", "C": "3", "D": "4"}


def test_only_plain_files_in_the_scripts_folder_are_sourced(tmp_path):
    folder = tmp_path / "job"
    folder.mkdir()
    (tmp_path / "outside.sh").write_text("B=secret")
    (folder / "link.sh").symlink_to(tmp_path / "outside.sh")
    os.mkfifo(folder / "pipe")
    (folder / "model.sh").write_text("A=$1; return; A=no")
    refused = ["../outside.sh", "link.sh", "pipe", "/dev/zero"]
    lines = ['. "$(dirname "$0")/model.sh" 7', *(f"source {name}" for name in refused)]
    (folder / "job.sh").write_text("\n".join([*lines, f"{START} $A $B"]))
    launched = read_launched(folder / "job.sh", {})
    assert after_start(launched.words) == ["7", Unresolved("$B", ("B",))]
    assert [note.partition(",")[0] for note in launched.notes] == refused
    assert not looks_like_launched(folder / "pipe")
    with pytest.raises(InputError, match="not a plain file"):
        read_launched(folder / "pipe", {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_", "size"),
    [
        ("model=llama3_70b gpus=260 launcher=slurm", (33, 8, 260)),
        ("model=llama3_8b gpus=8", (1, 8, None)),
        ("model=bert_110m gpus=16", (2, 8, None)),
        ("model=gpt3 size=0.005 gpu=cpu gpus=2", (1, 2, None)),
    ],
)
def test_our_own_scripts_read_back(request_, size, configure, bash, tmp_path):
    job = tmp_path / "it's a job"
    assert configure(request_, "engine=megatron-lm", f"out={job}").code == 0
    # The script prepares its data with Python, which is of no interest here.
    for python in ("python", "python3"):
        (tmp_path / "tools" / python).symlink_to(shutil.which("true"))
    passed = bash(script=job / "launch.sh", MASTER_ADDR="a", NODE_RANK="0")
    entry = next(n for n, word in enumerate(passed) if "/pretrain_" in word)
    for script in [job / "launch.sh", *job.glob("*.sbatch")]:
        launched = read_launched(script, {})
        assert [launched.entry_point, *launched.words] == passed[entry:]
        assert (launched.nodes, launched.gpus_per_node, launched.gpus) == size
        assert launched.env["JOB_DIR"] == str(job) and launched.notes == ()
    assert not looks_like_launched(job / "recipe.yaml") and not looks_like_launched(job)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["megatron-core", "deepspeed", "lightning"])
def test_other_engines_scripts_have_no_launch(engine, configure, tmp_path):
    assert configure("model=llama3_8b gpus=16 out=job", f"engine={engine}").code == 0
    assert looks_like_launched(tmp_path / "job/launch.sh")
    with pytest.raises(NoLaunchFound):
        read_launched(tmp_path / "job/launch.sh", {})


WATCHED = """import sys
from pathlib import Path
from configurator.review.source import looks_like_launched, read_launched
assert looks_like_launched(Path("job.sh")) and "tree_sitter" not in sys.modules
def watch(event, arguments):
    writes = event == "open" and arguments[2] & 3
    if writes or event.startswith(("subprocess.", "os.exec", "os.system", "os.fork", "os.posix_")):
        print(event)
sys.addaudithook(watch)
print(len(read_launched(Path("job.sh"), {}).words))
"""


@pytest.mark.slow
def test_nothing_is_executed(read, bash, tmp_path):
    forms = ["{}", "x=$({})", "x=`{}`", "eval '{}'", "bash -c '{}'", "cat <({})", ": ${{u:-$({})}}"]
    forms += ["x='a[$({})]'; : $((x))", "cat <<E\n$({})\nE", "trap '{}' EXIT", "echo '{}' | sh"]
    lines = [form.format(f"touch ran{n}") for n, form in enumerate(forms)]
    read("\n".join([*lines, "echo x > ran", "RUN"]))
    watched = subprocess.run(
        [sys.executable, "-B", "-c", WATCHED], cwd=tmp_path, capture_output=True
    )
    assert watched.stdout == b"2\n", watched.stderr
    assert not list(tmp_path.rglob("ran*"))
    bash()
    assert len(list(tmp_path.rglob("ran*"))) == len(forms) + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    quick(
        fork_bomb=":(){ :|:& };:",
        long_loop="for ((i = 0; i < 10**9; i++)); do :; done",
        long_range="for i in {1..1000000000} $(seq 1000000000); do :; done",
        doubling="a=x; while :; do a=$a$a; done",
        array_doubling="a=(x); while :; do a+=(${a[@]}); done",
        braces=": " + "{a,b}" * 60,
        garbage=">" * 35_000,
        sources_itself="source job.sh",
        eval="a='eval $a'; eval $a",
        arithmetic="a=a; : $((a))",
        brackets="(" * 5000 + "a" + " )" * 5000,
        substitutions=": " + "$(: " * 5000 + ")" * 5000,
        defaults=": " + "${a:-" * 5000 + "}" * 5000,
        pattern="a=" + "a" * 90_000 + "; : ${a//*a*a*a*b/}",
        branches="f() { if x; then f; else f; fi; }; f",
    ),
)
def test_hostile_scripts_meet_a_limit(script, read, monkeypatch):
    # Lower limits save time.
    monkeypatch.setattr("configurator.shell.state.MAX_STEPS", 20_000)
    monkeypatch.setattr("configurator.shell.state.MAX_PARSER_SECONDS", 0.2)
    with pytest.raises(InputError, match=r"job\.sh: .* limit of"):
        read(script + "\nRUN")


def test_huge_numbers_and_slow_expressions_are_not_worked_out(read):
    launched = read(
        f"[[ {'a' * 50}b =~ ^(a+)+$ ]] && r=1\n"
        f"RUN $((9**9**9 > 0 || 1)) $(({'9' * 5000})) $(echo 9^9^9 | bc) $((1/0)) $r"
    )
    assert [type(word) for word in after_start(launched.words)] == [str, *[Unresolved] * 4]


@pytest.mark.parametrize(
    ("script", "line"),
    [
        ("a=1\nb='open\nRUN", 2),
        ("a=1\n\nif true; then\nRUN", 3),
        ("a=1\nfi\nRUN", 2),
        ("a=1\ncat <<E\n$(x\nE\nRUN", 2),
        ("a=1\nA=(x\nRUN", 2),
        ("a=1\neval 'b=$(x'\nRUN", 2),
    ],
)
def test_a_syntax_error_is_named_with_its_line(script, line, read):
    with pytest.raises(InputError, match=f"job.sh: has a syntax error at line {line} "):
        read(script)


def test_a_syntax_error_that_does_not_matter_is_passed_over(read):
    launched = read("x=$(if)\nRUN --a\necho 'open")
    assert launched.words[-1] == "--a" and "syntax error at line 3" in launched.notes[0]


def test_a_list_of_flags_needs_no_backslashes_or_quotes(read):
    launched = read("# mine\n--a 1 \\\n--b 'x y'  # it's\n--layout Et|(t|)*2,L\n--tp $TP", TP="2")
    assert launched.words == ("--a", "1", "--b", "x y", "--layout", "Et|(t|)*2,L", "--tp", "2")
    assert launched.kind == "flags"
    with pytest.raises(InputError, match="never closed"):
        read("--a 'x\n--b")
