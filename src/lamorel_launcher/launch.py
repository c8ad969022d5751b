"""python -m lamorel_launcher.launch --config-path DIR --config-name NAME key=value ..."""

from sayso.compat.lamorel.launcher import main

if __name__ == "__main__":
    main()
