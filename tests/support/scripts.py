"""Launch scripts and flags for `migrate` to read."""

LLAMA = """--num-layers 2 --hidden-size 48 --num-attention-heads 4 --seq-length 16 --swiglu --normalization RMSNorm \
    --position-embedding-type rope --disable-bias-linear --hidden-dropout 0 --attention-dropout 0 --lr 1e-3"""


SCRIPTS = [
    r"""A=1; B="x  y"; show $A $B "$B" '$B' \$B "" $A$B"$A" a\ b "q\"\$\x" $'a\tb' # gone""",
    r"""E=; show ${U:-d} ${U-d} ${E:-d} "${E-d}" ${E:+p} ${E+p} ${U:-"a b"} ${U:-a b} "${U:-a b}" ${N:=5} $N""",
    r"""P=a/b.tar.gz; show ${P#*/} ${P##*.} ${P%.*} ${P%%.*} ${P/a/x} ${P//a/x} ${#P} ${P:2:3} ${P: -2} ${P^^}""",
    'A=(--a 1  # a comment\n "--b 2" \\\n 3); A+=("${A[0]}" z); E=(); show ${A[@]} "${A[@]}" "${A[*]}" "${E[@]}"',
    r"""A=(a b c); i=1; A[1]=x; show ${A[i+1]} ${A[-1]} $A "${A[@]:1}" ${#A[@]} ${!A[@]}; N=i; show ${!N}""",
    r"""declare -A T=([small]=4 [large]=32); T[huge]=9; K=large; show ${T[$K]} ${T[huge]}""",
    'O=" \\\n --a 1 \\\n --b 2"; O+=" --c"; O="${O} --d"; show $O \\\n last 2>&1 | cat',
    r"""G=8; N=$((G * 2)); show $(($G*$N/3)) $[G+1] $((-7/2)) $((-7%2)) $((2**3**2)) $((10#08+0x10+010))""",
    r"""n=0; ((n++)); ((n+=4)); let n=n*2; if ((n == 10 && !0)); then show $n $(expr $n \* 3 + 1); fi""",
    r"""S=7B; if [ $S = 1B ]; then H=1; elif [[ $S == 7* && -n $S ]]; then H=2; else H=3; fi; show $H""",
    r"""S=ab; [[ $S == "a*" ]] && show 1 || show 2; [ 3 -lt 10 -a ! -z $S ] && show 3; ! [ $S != ab ] && show 4""",
    "for S in a bb c; do case $S in\n a|z) show 1;;\n (b*) show 2\n ;;\n *) show 3;; esac; done",
    r"""for i in {08..10} x{a,b}; do [ $i = 09 ] && continue; show $i; done; for ((j=0;j<2;j++)); do show $j; done""",
    r"""f() { local A=$1; shift; show $A "$@" $#; return 1; }; A=o; f 1 "2 3" || show $A; function g { show; }; g""",
    r"""set -- --n 4 --k; while [[ $# -gt 0 ]]; do case $1 in --n) N=$2; shift 2;; *) break; esac; done; show $N $@""",
    r"""C="show 'a b' \$X"; X=1; eval $C; (X=2; show $X); X=3 true; show $X; unset X; show ${X:-none}""",
    r"""show $(dirname a/b/c) `basename a/b` "$(echo "x  y")" $(echo $(echo deep)); { show in; } ; show "$(true)" """,
    'X=5; J=$(cat <<EOF\n{"a": $X, "b": "\\$X"}\nEOF\n); cat <<-\'END\' >/dev/null\n\tit\'s $(\n\tEND\nshow "$J"',
]
LAUNCH = "\ntrl sft --model_name_or_path m --dataset_name d $MORE\n"
