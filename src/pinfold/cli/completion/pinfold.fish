function __pinfold_offers
    set -l words (commandline --current-process --cut-at-cursor --tokenize)
    set -l program (string replace --regex '^~/' "$HOME/" -- $words[1])
    type --query $program; or return
    set -l offers (commandline --current-process --cut-at-cursor | $program __complete 2>/dev/null)
    string match --invert -- '' $offers
    if contains -- '' $offers
        # A command that fish has no completions for gets file names.
        complete --do-complete "__pinfold_files "(commandline --current-token --cut-at-cursor)
    end
end
complete --command pinfold --erase
complete --command pinfold --no-files --arguments '(__pinfold_offers)'
