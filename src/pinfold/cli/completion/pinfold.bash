# shellcheck shell=bash
_pinfold() {
    local line=${COMP_LINE:0:COMP_POINT} offer rest files=
    # Bash replaces only what follows the last = or : of a word.
    local kept=${line##*[[:space:]]}
    kept=${kept%"$2"}
    COMPREPLY=()
    while IFS=$'\t' read -r offer rest; do
        if [ -n "$offer" ]; then COMPREPLY+=("${offer#"$kept"}"); else files=yes; fi
    done < <(printf %s "$line" | "${1/#\~\//$HOME/}" __complete 2>/dev/null)
    if [ -n "$files" ]; then
        while IFS= read -r offer; do
            COMPREPLY+=("$offer")
            compopt -o filenames 2>/dev/null
        done < <(compgen -f -- "$2")
    fi
    if [[ ${#COMPREPLY[@]} = 1 && ${COMPREPLY[0]} = *: ]]; then compopt -o nospace 2>/dev/null; fi
    return 0
}
complete -F _pinfold pinfold
