from scatr.cli import main

main()
