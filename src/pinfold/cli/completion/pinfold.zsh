#compdef pinfold
_pinfold() {
    local line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX" offer word files
    local -a whole started
    print -rn -- $line | ${${(Q)words[1]}/#\~\//$HOME/} __complete 2>/dev/null |
        while IFS= read -r offer; do
            word=${${offer%%$'\t'*}//:/\\:}
            case $offer in
                '') files=yes ;;
                *:$'\t') started+=($word) ;;
                *$'\t') whole+=($word) ;;
                *) whole+=("$word:${offer#*$'\t'}") ;;
            esac
        done
    _describe pinfold whole -- started -S ''
    if [[ -n $files ]]; then
        compset -P '--[^=]#='
        _files
    fi
    (( compstate[nmatches] ))
}
# It may be loaded from a file in $fpath, or sourced.
if [[ $funcstack[1] = _pinfold ]]; then
    _pinfold "$@"
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
    compdef _pinfold pinfold
fi
