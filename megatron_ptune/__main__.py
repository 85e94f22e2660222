from megatron_ptune.cli import main

main()
