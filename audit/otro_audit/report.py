"""A study as JSON, and as a table."""

from math import log2

from rich.console import Console
from rich.table import Table

from otro_audit.estimate import Observer, bits, recovered
from otro_audit.lengths import Chats
from otro_audit.study import Study


def as_json(study: Study, chats: Chats | None) -> dict[str, dict[str, object]]:
    report: dict[str, dict[str, object]] = {
        name: {
            "recovered": recovered(observer.suspects),
            "bits": bits(observer.suspects),
            "prior_bits": log2(len(observer.suspects)),
            "prompts": len(observer.suspects),
            "source": observer.source,
            "sees": observer.sees,
        }
        for name, observer in (study.observers | (chats.observers if chats else {})).items()
    }
    report["otro"] |= {
        "leaks": study.leaks,
        "findings": study.findings,
        "prompts_with_twins": study.prompts_with_twins,
    }
    if chats:
        report["chat"] |= {
            "max_tokens": chats.max_tokens,
            "answers_at_limit": chats.answers_at_limit,
        }
    report["otro_with_escapes"] |= {
        "escape_share": study.escapes_in_file / study.prompts_in_file,
        "escapes_in_file": study.escapes_in_file,
        "prompts_in_file": study.prompts_in_file,
    }
    return report


def show(study: Study, chats: Chats | None, console: Console) -> None:
    console.print(_table(study.observers))
    count = len(study.observers["otro"].suspects)
    escapes, in_file = study.escapes_in_file, study.prompts_in_file
    traced_escapes = len(study.observers["otro_with_escapes"].suspects) - count
    console.print(
        f"\nThe observers choose among {count:,} prompts that take no escape: "
        f"{log2(count):.2f} bits. The last two rows add {traced_escapes:,} that take one. "
        "With more prompts, more bits are left.\n"
        f"{escapes:,} of the file's {in_file:,} prompts take an escape ({escapes / in_file:.2%})."
    )
    if chats:
        console.print("", _table(chats.observers))
        console.print(
            f"\nThese choose among {len(chats.observers['chat'].suspects):,} chats, and can replay "
            f"the model. {chats.answers_at_limit:,} answers reached {chats.max_tokens:,} tokens; "
            "with a higher limit their lengths would show more."
        )
    else:
        console.print("A host also sees the answer's length, which shows more: try --answers 300.")

    if study.leaks:
        console.print("LEAK: our tokenizer's traces show more than is public.", style="bold red")
        for finding in study.findings:
            console.print(f"  {finding}.", markup=False)
    else:
        console.print(
            "Our tokenizer's traces show nothing beyond the public values. "
            f"{study.prompts_with_twins:,} prompts share theirs with another.",
            style="bold green",
        )


def _table(observers: dict[str, Observer]) -> Table:
    table = Table("Observer", "Sees", "Source", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for heading in "Recovered", "Bits left":
        table.add_column(heading, justify="right", no_wrap=True)
    for name, observer in observers.items():
        figures = f"{recovered(observer.suspects):.1%}", f"{bits(observer.suspects):.2f}"
        style = "bold" if name in ("otro", "chat") else None
        table.add_row(name, observer.sees, observer.source, *figures, style=style)
    return table
