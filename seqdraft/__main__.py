from seqdraft.cli import main

main()
