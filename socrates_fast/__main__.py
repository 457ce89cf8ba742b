from socrates_fast.cli import main

main()
